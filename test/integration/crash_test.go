package integration

import (
	"bufio"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/wire"
)

func init() { probes["kill-at"] = killAt }

// killAt traces the process args[0], and kills it as it enters its args[1]th
// system call that writes to a disk or passes a message. Between two of those,
// nothing that outlasts a process can change, so they are all the steps there are.
func killAt(args []string) int {
	pid, _ := strconv.Atoi(args[0])
	left, _ := strconv.Atoi(args[1])
	steps := []uint64{unix.SYS_WRITE, unix.SYS_SENDMSG, unix.SYS_RECVMSG, unix.SYS_FSYNC, unix.SYS_FDATASYNC, unix.SYS_PWRITE64}
	runtime.LockOSThread()
	ptrace := func(request, tid int, addr, data uintptr) {
		_, _, _ = unix.Syscall6(unix.SYS_PTRACE, uintptr(request), uintptr(tid), addr, data, 0, 0)
	}
	threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	for _, thread := range threads {
		tid, _ := strconv.Atoi(thread.Name())
		ptrace(unix.PTRACE_SEIZE, tid, 0, unix.PTRACE_O_TRACECLONE|unix.PTRACE_O_TRACESYSGOOD)
		ptrace(unix.PTRACE_INTERRUPT, tid, 0, 0)
	}
	fmt.Println("tracing")
	for previous := uint64(0); ; {
		var status unix.WaitStatus
		tid, err := unix.Wait4(-1, &status, unix.WALL, nil)
		if err == unix.ECHILD {
			return 0
		}
		signal := status.StopSignal()
		if signal == unix.SIGTRAP|0x80 {
			var info [11]uint64
			_, _, _ = unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_GET_SYSCALL_INFO, uintptr(tid), unsafe.Sizeof(info), uintptr(unsafe.Pointer(&info)), 0, 0)
			if number := info[3]; uint8(info[0]) == unix.PTRACE_SYSCALL_INFO_ENTRY && slices.Contains(steps, number) {
				// A commit is a long row of pwrites, of which a few will do.
				if number != unix.SYS_PWRITE64 || previous != number || info[7]%5 == 0 {
					left--
				}
				if previous = number; left == 0 {
					_ = unix.Kill(pid, unix.SIGKILL)
				}
			}
		}
		if signal&^0x80 == unix.SIGTRAP || signal < 0 {
			signal = 0
		}
		ptrace(unix.PTRACE_SYSCALL, tid, 0, uintptr(signal))
	}
}

func TestAKillAtEachStepNeverRunsACallTwice(t *testing.T) {
	t.Parallel()
	h := newHost(t, multiUser)
	c := h.serve(effectGrant)
	seen := map[string]int{}
	for step, survived := 1, false; !survived; step++ {
		tracer := h.command(0, probe, "kill-at", fmt.Sprint(h.keeperPID()), fmt.Sprint(step))
		out, err := tracer.StdoutPipe()
		must(t, err)
		must(t, tracer.Start())
		_, err = bufio.NewReader(out).ReadString('\n')
		must(t, err)

		family, before := descendants(h.keeperPID()), h.effects()
		once := effect.with(args{"callId": fmt.Sprint("step-", step)})
		_, refusal := c.try("use_secret", once)
		if survived = refusal == nil; !survived && refusal.Code != wire.OutcomeUnknown && refusal.Code != "" {
			t.Fatalf("step %d: %+v", step, refusal)
		}
		h.kill()
		must(t, tracer.Wait())
		awaitDeath(t, family...)
		ran := h.effects() - before

		h.start()
		_, repeat := c.try("use_secret", once)
		total := h.effects() - before
		status := call[wire.Run](c, "get_run", args{"callId": once["callId"]}).Status
		switch {
		case repeat == nil && status == wire.Exited && total == 1:
		case repeat != nil && repeat.Code == wire.OutcomeUnknown && status == wire.Unknown && total == ran && ran <= 1 && !survived:
		default:
			t.Fatalf("step %d: ran %d times, then %d in all; the repeat got %+v and the status is %s", step, ran, total, repeat, status)
		}
		seen[fmt.Sprint(status, " after ", ran)]++
	}
	// Killed before the row, after the row, after the effect, and after the outcome.
	if t.Log(seen); len(seen) != 4 {
		t.Errorf("the kills did not reach every phase: %v", seen)
	}
	h.admin("audit", "verify").ok()
	if began, ended := h.audit("--event", "access", "--result", "allowed"), h.audit("--event", "run.end"); len(began) != len(ended) {
		t.Errorf("%d runs began and %d ended", len(began), len(ended))
	}
}

func TestNothingOutlivesTheDaemon(t *testing.T) {
	for _, victim := range []string{"keeper", "launcher", "both", "stopped"} {
		t.Run(victim, func(t *testing.T) {
			eachMode(t, func(t *testing.T, h *host) {
				c := h.serve(open())
				lost := make(chan *wire.Error)
				go func() {
					_, refusal := c.try("use_secret", sleeper.with(args{"background": false, "callId": "long"}))
					lost <- refusal
				}()
				cgroup := cgroupOf(t, h.awaitRunning(sleeperLine))
				family, keeper, launcher := descendants(h.keeperPID()), h.keeperPID(), h.launcherPID()
				switch victim {
				case "keeper":
					must(t, syscall.Kill(keeper, syscall.SIGKILL))
				case "stopped":
					must(t, syscall.Kill(keeper, syscall.SIGTERM))
				case "launcher":
					must(t, syscall.Kill(launcher, syscall.SIGKILL))
				default:
					must(t, syscall.Kill(keeper, syscall.SIGSTOP))
					must(t, syscall.Kill(launcher, syscall.SIGKILL))
					must(t, syscall.Kill(keeper, syscall.SIGKILL))
				}
				if refusal := <-lost; refusal == nil || refusal.Code != wire.OutcomeUnknown || !strings.Contains(refusal.Hint, "check its effect") {
					t.Errorf("the call got %+v", refusal)
				}
				awaitDeath(t, append(family, keeper)...)
				h.kill()
				h.start()
				if r := call[wire.Run](c, "get_run", args{"callId": "long"}); r.Status != wire.Unknown || r.ExitCode != nil {
					t.Errorf("get_run: %+v", r)
				}
				if _, err := os.Stat(filepath.Dir(cgroup)); err == nil && h.status().Caps == "cgroups" {
					t.Errorf("%s was not swept", cgroup)
				}
			})
		})
	}
}

// strace follows the process pid until the test ends, and returns what it prints.
func (h *host) strace(pid int, options ...string) *lockedBuffer {
	trace := h.command(0, needProgram(h.t, "strace"), append(options, "-f", "-p", fmt.Sprint(pid))...)
	calls := &lockedBuffer{}
	trace.Stderr = calls
	must(h.t, trace.Start())
	h.t.Cleanup(func() {
		_ = trace.Process.Kill()
		_ = trace.Wait()
	})
	eventually(h.t, "strace is attached", func() bool { return strings.Contains(calls.String(), "attached") })
	return calls
}

// A kill cannot show whether a commit would outlast a power cut. The order of the
// keeper's system calls can: a sync of the log's journal, and only then the command.
func TestTheRowIsOnDiskBeforeTheCommandStarts(t *testing.T) {
	t.Parallel()
	h := newHost(t, multiUser)
	c := h.serve(open())
	calls := h.strace(h.keeperPID(), "-y", "-e", "pwrite64,fdatasync,fsync,sendmsg")
	c.exits(0, shell("true"))
	synced := func(calls string) bool {
		write, sync := strings.LastIndex(calls, "pwrite64("), strings.LastIndex(calls, "fdatasync(")
		return write >= 0 && sync > write && strings.Contains(calls[sync:], "audit.db-wal")
	}
	eventually(t, "the outcome is synced too", func() bool {
		_, after, _ := strings.Cut(calls.String(), `{\"Start\"`)
		return synced(after)
	})
	if before, _, _ := strings.Cut(calls.String(), `{\"Start\"`); !synced(before) {
		t.Errorf("before the start:\n%s", before)
	}
}

func TestOneDaemonForEachStore(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		c := h.serve(open())
		h.admin("daemon").fails(1, "another daemon is using")
		c.exits(0, shell("true"))
	})
}
