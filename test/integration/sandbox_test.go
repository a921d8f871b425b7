package integration

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"abadge-sandbox/internal/wire"
)

func TestEveryNamespaceIsFreshAndNoPrivilegeIsLeft(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		h.env = []string{"HOST_ONLY=1"}
		c := h.serve(open())
		c.run(sleeper)
		first := h.awaitRunning(sleeperLine)
		c.run(sleeper.with(args{"args": []string{"3601"}}))
		second := h.awaitRunning("sleep 3601")
		for _, kind := range []string{"user", "mnt", "pid", "net", "ipc", "uts", "cgroup"} {
			seen := map[string]bool{}
			for _, pid := range []int{os.Getpid(), h.launcherPID(), first, second} {
				link, err := os.Readlink(fmt.Sprintf("/proc/%d/ns/%s", pid, kind))
				must(t, err)
				if seen[link] && (pid == first || pid == second) {
					t.Errorf("the %s namespace is shared", kind)
				}
				seen[link] = true
			}
		}
		const none = "0000000000000000"
		for name, want := range map[string]string{"CapPrm": none, "CapEff": none, "CapBnd": none, "CapAmb": none, "NoNewPrivs": "1", "Seccomp": "2"} {
			for _, pid := range []int{first, procNumber(first, "status", "PPid")} {
				if got := procField(pid, "status", name); got != want {
					t.Errorf("%s of %s is %s", name, cmdline(pid), got)
				}
			}
		}
		if fds, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", first)); len(fds) != 3 {
			t.Errorf("the command has the descriptors %v", fds)
		}
		var names []string
		for line := range strings.Lines(h.debug("env").ok()) {
			names = append(names, strings.Split(line, "=")[0])
		}
		if !slices.Equal(names, []string{"ABADGE_SECRET", "HOME", "LANG", "PATH", "TAR_OPTIONS", "USER"}) {
			t.Errorf("the environment has %v", names)
		}
		c.exits(0, shell(`! (: </dev/tty) && touch /tmp/mark ~/mark /dev/shm/mark mark`))
		for range 8 {
			c.exits(0, shell(`test -z "$(find /tmp ~ /dev/shm -name mark)"`))
		}
	})
}

func TestTheProcessesAreSeparate(t *testing.T) {
	t.Parallel()
	h := newHost(t, multiUser)
	c := h.serve(open())
	c.run(sleeper)
	command := h.awaitRunning(sleeperLine)
	c.run(sleeper.with(args{"args": []string{"3601"}}))
	uid := func(pid int) int { return procNumber(pid, "status", "Uid") }
	uids := []int{uid(h.launcherPID()), uid(h.keeperPID()), uid(c.front.Process.Pid), uid(command), uid(h.awaitRunning("sleep 3601"))}
	if uids[0] != 0 || len(slices.Compact(slices.Sorted(slices.Values(uids)))) != 5 {
		t.Errorf("launcher, keeper, front and two runs have the uids %v", uids)
	}
	threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", h.keeperPID()))
	must(t, err)
	for _, thread := range threads {
		if caps := procField(h.keeperPID(), "task/"+thread.Name()+"/status", "CapPrm"); strings.Trim(caps, "0") != "" {
			t.Errorf("a thread of the keeper has the capabilities %s", caps)
		}
	}

	environ := fmt.Sprintf("/proc/%d/environ", command)
	if data, _ := os.ReadFile(environ); !strings.Contains(string(data), canary) {
		t.Error("control: root does not find the value in the command's environment")
	}
	for _, path := range []string{environ, fmt.Sprintf("/proc/%d/root/etc/passwd", command), h.home + "/state/key", h.home + "/state/items.db"} {
		h.unconfined("cat", path).fails(1, "Permission denied")
	}
	// Not even the keeper's own account may look inside it.
	h.execute(h.command(uids[1], "cat", fmt.Sprintf("/proc/%d/maps", h.keeperPID()))).fails(1, "Permission denied")

	// The value travels from keeper to init, so the other two never have it.
	for name, pid := range map[string]int{"command": command, "launcher": h.launcherPID(), "front": c.front.Process.Pid} {
		if got := memoryHolds(t, pid, canary); got != (name == "command") {
			t.Errorf("the value is in the %s's memory: %v", name, got)
		}
	}
	h.assertOnNoDisk(canary)
}

// memoryHolds searches the writable memory of a process.
func memoryHolds(t *testing.T, pid int, text string) bool {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	must(t, err)
	memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", pid))
	must(t, err)
	defer memory.Close()
	for line := range strings.Lines(string(maps)) {
		var from, to int64
		var mode string
		if _, err := fmt.Sscanf(line, "%x-%x %s", &from, &to, &mode); err == nil && strings.HasPrefix(mode, "rw") {
			data := make([]byte, to-from)
			if n, _ := memory.ReadAt(data, from); strings.Contains(string(data[:n]), text) {
				return true
			}
		}
	}
	return false
}

func TestTheRootIsBuiltFromNothing(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		c := h.serve(open())
		for _, path := range []string{"/var", "/root", "/sys", "/etc/shadow", h.home} {
			if _, err := os.Lstat(path); err != nil {
				t.Errorf("control: %v", err)
			}
			c.exits(1, shell("test -e "+path))
		}
		c.exits(0, shell(`test "$(ls -A /home) $(ls -A /run)" = "sandbox secrets"`))
		for _, dir := range []string{"/", "/usr", "/etc", "/etc/alternatives", "/dev", "/run/secrets"} {
			h.debug("mkdir", dir+"/x").fails(1, "Read-only file system")
		}
		h.debug("sh", "-c", "echo x >/proc/sys/kernel/hostname").fails(2, "Read-only file system")
		c.exits(0, shell(`test "$(echo a | awk '{print $1}') $(id -un)" = "a sandbox" && getent hosts localhost`))
		c.exits(0, shell(`test "$(ls -d /proc/[0-9]* | wc -l)" -le 5`))
	})
}

func TestThereIsNoNetwork(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		python := needProgram(t, "python3")
		tcp, err := net.Listen("tcp", "127.0.0.1:0")
		must(t, err)
		defer tcp.Close()
		abstract, err := net.Listen("unix", "@"+h.dir)
		must(t, err)
		defer abstract.Close()
		h.serve(open())
		for _, script := range []string{
			fmt.Sprintf("import socket; socket.create_connection(('127.0.0.1', %d))", tcp.Addr().(*net.TCPAddr).Port),
			fmt.Sprintf(`import socket; socket.socket(socket.AF_UNIX).connect('\0%s')`, h.dir),
		} {
			h.unconfined(python, "-c", script).ok()
			h.debug(python, "-c", script).fails(1, "Connection refused")
		}
		if got := h.debug(python, "-c", "import socket; print(socket.if_nameindex()[0], open('/proc/net/route').read().count('\\n'))").ok(); got != "(1, 'lo') 1\n" {
			t.Errorf("interfaces and routes: %s", got)
		}
	})
}

func TestRealProgramsFinish(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		python, node := needProgram(t, "python3"), needProgram(t, "node")
		h.serve(open())
		h.debug(python, "-c", `
import asyncio, multiprocessing
with multiprocessing.Pool(3) as pool:
    assert pool.map(abs, [-1, -2]) == [1, 2]
assert asyncio.run(asyncio.to_thread(abs, -3)) == 3`).ok()
		h.debug(node, "-e", `
const { Worker } = require('worker_threads');
process.exitCode = 1;
new Worker("require('worker_threads').parentPort.postMessage(require('fs').promises && 0)", { eval: true })
	.on('message', async code => { await require('fs').promises.readFile('/etc/passwd'); process.exitCode = code; });`).ok()
		// Careful programs turn core dumps off, and stop if they cannot.
		h.debug("sh", "-c", `ulimit -c 0 && grep -E '^Max core file size +[01] +[01] ' /proc/self/limits && grep -x 00000000 /proc/self/coredump_filter`).ok()
	})
}

func TestGoBuildFinishes(t *testing.T) {
	t.Parallel()
	goroot, err := exec.Command("go", "env", "GOROOT").Output()
	if err != nil {
		t.Skip("needs the Go toolchain")
	}
	h := anyHost(t)
	if root := strings.TrimSpace(string(goroot)); !strings.HasPrefix(root, "/usr/") {
		h.agentKeys = fmt.Sprintf("read = [%q]", root)
	}
	h.workFile("main.go", "package main\nfunc main() { println(6 * 7) }\n")
	h.serve(open())
	h.debug("sh", "-c", strings.TrimSpace(string(goroot))+"/bin/go build -o /tmp/answer main.go && /tmp/answer").fails(0, "42")
}

func TestNoProcessSurvives(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		c := h.serve(open())
		c.exits(0, shell("setsid sleep 300 & sleep 0.1; exit 0"))
		stubborn := shell("trap '' TERM; sleep 300 | sleep 300")
		if r := c.run(stubborn.with(args{"timeoutSeconds": 1})); r.Status != wire.Timeout || *r.ExitCode != 137 {
			t.Errorf("with the caller's timeout: %+v", r)
		}
		h.setPolicy(open(`timeout = "300ms"`))
		if r := c.run(stubborn.with(args{"timeoutSeconds": 3600})); r.Status != wire.Timeout {
			t.Errorf("past the grant's timeout: %+v", r)
		}
		if left := h.running("sleep 300"); len(left) > 0 {
			t.Errorf("%v survive", left)
		}
	})
}

func TestTheCommandCannotHarmInit(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		c := h.serve(open())
		c.exits(5, shell(`for signal in $(seq 1 64); do kill -$signal 1 || exit 1; done; sleep 0.1; exit 5`))
		c.exits(0, shell(`cat /proc/$$/environ >/dev/null && ! cat /proc/1/environ && ! cat /proc/1/mem && ! ls /proc/1/root/ &&
			for fd in $(seq 3 12); do ! ls -L /proc/1/fd/$fd || exit 1; done`))
	})
}

func TestCaps(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		python := needProgram(t, "python3")
		c := h.serve(open(`pids = 20`, `scratch = "8MiB"`))
		const forks = `
import os, signal
n = 1
try:
    while n < 100:
        if os.fork() == 0: signal.pause()
        n += 1
except BlockingIOError: pass
os._exit(n)`
		c.exits(20, args{"itemId": "token", "command": python, "args": []string{"-c", forks}})
		const watchers = "import ctypes, sys; sys.exit(sum(ctypes.CDLL(None).inotify_init() >= 0 for _ in range(10)))"
		h.unconfined(python, "-c", watchers).fails(10, "")
		h.debug(python, "-c", watchers).fails(4, "")
		c.exits(0, shell("head -c 4M /dev/zero >/tmp/a"))
		for _, file := range []string{"/tmp/a", "/dev/shm/a", "~/a", "a"} {
			h.debug("sh", "-c", "head -c 9M /dev/zero >"+file).fails(1, "No space left")
		}
		h.setPolicy(open())
		c.exits(100, args{"itemId": "token", "command": python, "args": []string{"-c", forks}})

		hog := func(mib int) args {
			return args{"itemId": "token", "command": python, "args": []string{"-c", fmt.Sprintf("b'x' * (%d << 20)", mib)}}
		}
		c.exits(0, hog(128))
		if h.status().Caps == "rlimits" {
			c.exits(1, hog(3000))
			h.setPolicy(open(`memory = "64MiB"`))
			if r := c.refused("", "use_secret", hog(1)); !strings.Contains(r.Message, "Delegate=yes") {
				t.Errorf("the refusal names no cure: %s", r.Message)
			}
			return
		}
		h.setPolicy(open(`memory = "64MiB"`))
		c.exits(137, hog(128))
		c.exits(0, hog(8))
	})
}

func TestOutputDoesNotGrowTheKeeper(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	c := h.serve(open())
	c.exits(0, shell("yes | head -c 1M"))
	before := procNumber(h.keeperPID(), "status", "VmHWM")
	if r := c.exits(0, shell("head -c 1G /dev/zero")); !r.Truncated {
		t.Errorf("result: %+v", r)
	}
	if grown := procNumber(h.keeperPID(), "status", "VmHWM") - before; before == 0 || grown >= 5000 {
		t.Errorf("the keeper's peak grew by %d kB from %d", grown, before)
	}
}

// Every sandbox starts the binary twice, and Go sets packages up in an order of
// its own. One more import in package ns can put the slow ones before it.
func TestSandboxesSkipTheSlowPackages(t *testing.T) {
	trace := func(name string) string {
		out, _ := (&exec.Cmd{Path: binary, Args: []string{name, "version"}, Env: []string{"GODEBUG=inittrace=1"}}).CombinedOutput()
		return string(out)
	}
	whole, role := trace("abadge-sandbox"), trace("abadge-sandbox: idmap")
	for _, slow := range []string{"github.com/santhosh-tekuri/jsonschema/v6", "golang.org/x/crypto/ssh", "net/http"} {
		if line := "init " + slow + " @"; !strings.Contains(whole, line) || strings.Contains(role, line) {
			t.Errorf("%s is set up before package ns, or not at all", slow)
		}
	}
}
