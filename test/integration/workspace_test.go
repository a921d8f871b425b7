package integration

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// inNamespace prepares to run the binary as uid, after script has changed the
// mounts in a namespace of its own.
func (h *host) inNamespace(script string, uid int, arguments ...string) *exec.Cmd {
	needRoot(h.t)
	script = fmt.Sprintf(`set -e; %s; exec setpriv --reuid %d --regid %[2]d --clear-groups "$@"`, script, uid)
	cmd := h.command(0, "sh", append([]string{"-c", script, "sh", binary}, arguments...)...)
	cmd.SysProcAttr.Unshareflags = syscall.CLONE_NEWNS
	return cmd
}

func listing(t testing.TB, dir string) string {
	t.Helper()
	out, err := exec.Command("find", dir, "-printf", `%P %y %s %m %T@\n`).Output()
	must(t, err)
	return string(out)
}

func TestScratchWritesVanishAndLeaveNoStub(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		h.mkdir(h.workspace+"/src", h.agentUID)
		h.workFile("src/a", "original")
		h.workFile("b", "original")
		before := listing(t, h.workspace)
		unchanged := func(when string) {
			if now := listing(t, h.workspace); now != before {
				t.Errorf("%s the workspace is\n%s", when, now)
			}
		}
		c := h.serve(open())
		script := `echo "$ABADGE_SECRET" >>src/a && rm b && mkdir new && mv src moved && grep -q original moved/a && exec sleep 3600`
		if h.mode == singleUser && !kernelAtLeast(6, 6) {
			// There an overlay in a user namespace cannot remove a directory of the workspace.
			script = strings.Replace(script, "mv src", "cp -r src", 1)
		}
		c.run(shell(script).with(args{"background": true, "delivery": "file"}))
		command := h.awaitRunning(sleeperLine)
		unchanged("during a run")
		h.kill()
		awaitDeath(t, command)
		unchanged("after a kill")
		if mounts, _ := os.ReadFile("/proc/self/mountinfo"); strings.Contains(string(mounts), h.dir) {
			t.Error("the host has a mount in the test's directory")
		}
	})
}

func TestPooledSandboxesSeeTheWorkspaceAsItIs(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		c := h.serve(open())
		for i := range 6 {
			// The pool must be at rest first: a build that finds no workspace is not tried again.
			eventually(t, "the pool is ready", func() bool {
				pool := children(h.launcherPID())
				return len(pool) > 0 && !slices.ContainsFunc(pool, func(pid int) bool { return procNumber(pid, "status", "Seccomp") != 2 })
			})
			if i%2 == 1 {
				must(t, os.RemoveAll(h.workspace))
				h.mkdir(h.workspace, h.agentUID)
			}
			h.workFile("n", fmt.Sprint(i))
			c.exits(i, shell("exit $(cat n)"))
		}
	})
}

func TestWorkspaceNone(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		c := h.serve(open(`workspace = "none"`))
		c.exits(0, shell(`test "$PWD" = "$HOME" && ! test -e `+h.workspace))
	})
}

func TestWorkspaceOnATmpfsWithASubmount(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		h.addItem("token", canary)
		h.setPolicy(open())
		mount := func(dir string) string {
			return fmt.Sprintf("mkdir -p %s; mount -t tmpfs -o nosuid,nodev,uid=%d,gid=%[2]d x %[1]s; echo here >%[1]s/file", dir, h.agentUID)
		}
		h.startCommand(h.inNamespace(mount(h.workspace), h.ownerUID, "daemon"))
		c := h.connect()
		if _, refusal := c.try("use_secret", shell("true")); refusal != nil && h.mode == multiUser && !kernelAtLeast(6, 3) {
			// Older kernels cannot idmap a tmpfs.
			if !strings.Contains(refusal.Message, "put it on ext4") {
				t.Errorf("the refusal names no cure: %s", refusal.Message)
			}
			return
		}
		c.exits(0, shell("grep -q here file && touch new"))
		h.stop()

		h.startCommand(h.inNamespace(mount(h.workspace)+"; "+mount(h.workspace+"/sub"), h.ownerUID, "daemon"))
		if h.mode == singleUser {
			if r := c.refused("", "use_secret", shell("true")); !strings.Contains(r.Message, "unmount that, or run the daemon with sudo") {
				t.Errorf("the refusal names no cure: %s", r.Message)
			}
			return
		}
		c.exits(0, shell("grep -q here file && grep -q here sub/file && touch sub/new"))
		c.exits(1, shell("test -e sub/new"))
	})
}

func kernelAtLeast(major, minor int) bool {
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	var haveMajor, haveMinor int
	_, _ = fmt.Sscanf(string(release), "%d.%d", &haveMajor, &haveMinor)
	return haveMajor > major || haveMajor == major && haveMinor >= minor
}

func TestWorkspaceBehindASymlink(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		real := h.workspace
		h.workFile("file", "here")
		must(t, os.Symlink(h.dir, h.dir+"/link"))
		h.workspace = h.dir + "/link/work"
		c := h.serve(open())
		for _, dir := range []string{h.workspace, real} {
			c.exits(0, shell("grep -q here file "+dir+"/file").with(args{"cwd": dir}))
		}
	})
}

func TestASwappedWorkspaceIsRefused(t *testing.T) {
	t.Parallel()
	h := newHost(t, multiUser)
	h.workspace += "/inner"
	h.mkdir(h.workspace, h.agentUID)
	c := h.serve(open())
	c.exits(0, shell("true"))
	for _, target := range []string{h.home + "/state", "/etc", "/"} {
		must(t, os.Remove(h.workspace))
		must(t, os.Symlink(target, h.workspace))
		h.chown(h.workspace, h.agentUID)
		if r := c.refused("", "use_secret", shell("true")); !strings.Contains(r.Message, "account owns") {
			t.Errorf("a link to %s: %s", target, r.Message)
		}
		// Nor may the swap make the policy invalid, which would stop other agents.
		h.admin("policy", "check").ok()
	}
}

func TestWorkspaceFilesOfOtherOwners(t *testing.T) {
	t.Parallel()
	h := newHost(t, multiUser)
	must(t, os.Chown(h.workFile("odd-group", "x"), h.agentUID, 0))
	h.write(h.workspace+"/roots", "x", 0, 0o600)
	c := h.serve(open())
	c.exits(0, shell("echo y >>odd-group && ! cat roots"))
}

func TestSocketsAndFIFOsInScratchAreDead(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		python := needProgram(t, "python3")
		listener, err := net.Listen("unix", h.workspace+"/socket")
		must(t, err)
		defer listener.Close()
		must(t, unix.Mkfifo(h.workspace+"/fifo", 0o600))
		h.chown(h.workspace+"/socket", h.agentUID)
		h.chown(h.workspace+"/fifo", h.agentUID)
		fifo, err := unix.Open(h.workspace+"/fifo", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		must(t, err)
		defer unix.Close(fifo)
		arrived := func() bool {
			n, _ := unix.Read(fifo, make([]byte, 100))
			return n > 0
		}
		h.serve(open())
		const connect, send = "import socket; socket.socket(socket.AF_UNIX).connect('socket')", "echo leak 1<>fifo"
		h.debug(python, "-c", connect).fails(1, "Connection refused")
		if h.debug("sh", "-c", send).ok(); arrived() {
			t.Error("bytes arrived through the FIFO")
		}
		h.unconfined(python, "-c", connect).ok()
		if h.unconfined("sh", "-c", send).ok(); !arrived() {
			t.Error("control: nothing arrived")
		}
	})
}

func TestReadAndPathDirectories(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		tools := h.dir + "/tools"
		h.mkdir(tools, h.ownerUID)
		h.mkdir(tools+"/bin", h.ownerUID)
		h.mkdir(tools+"/sub", h.ownerUID)
		h.write(tools+"/bin/mine", "#!/bin/sh\nexit 9", h.ownerUID, 0o755)
		h.agentKeys = fmt.Sprintf("read = [%q]\npath = [%q]", tools, tools+"/bin")
		h.addItem("token", canary)
		h.setPolicy(open())
		h.startCommand(h.inNamespace(fmt.Sprintf("mount -t tmpfs -o mode=755,uid=%d x %s/sub", h.ownerUID, tools), h.ownerUID, "daemon"))
		h.connect().exits(9, args{"itemId": "token", "command": "mine"})
		for _, dir := range []string{tools, tools + "/sub"} {
			h.debug("touch", dir+"/x").fails(1, "Read-only file system")
		}
	})
}

func TestADanglingResolvConf(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		h.addItem("token", canary)
		h.setPolicy(open())
		// The accounts stay, since the keeper's may be among them.
		const bareEtc = "{ mount -t tmpfs -o mode=755 x /etc; install -m 644 /dev/stdin /etc/passwd; } </etc/passwd"
		h.startCommand(h.inNamespace(bareEtc+"; ln -s /gone /etc/resolv.conf; ln -s /gone /etc/localtime", h.ownerUID, "daemon"))
		h.connect().exits(0, shell("test -f /etc/resolv.conf"))
	})
}

func TestAHostThatCannotIsolateIsRefused(t *testing.T) {
	t.Parallel()
	h := newHost(t, singleUser)
	h.execute(h.inNamespace("mount --bind /dev/null /proc/uptime", h.ownerUID, "daemon")).fails(1, "/proc are masked")

	// The limit is per user namespace, so it can be set in one made for the test.
	noMore := h.command(h.ownerUID, "unshare", "--map-root-user", "sh", "-c", `echo 0 >/proc/sys/user/max_user_namespaces && exec "$0" daemon`, binary)
	h.execute(noMore).fails(1, "hint: raise the sysctl user.max_user_namespaces")
	h.admin("status").fails(1, "not running")
}
