//go:build guest

package integration

import (
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"abadge-sandbox/internal/account"
	"abadge-sandbox/internal/wire"
)

// These tests change the machine's accounts, sudoers, sysctls and services, and
// each builds on those before it. test/vagrant/run starts them.
var inGuest = flag.Bool("guest", false, "this is a throw-away machine with the package installed")

const (
	payload   = "/opt/payload"
	agentUser = "agent-2501"
	soloUser  = "solo" // an ordinary user, in single-user mode
)

// A machine is the guest's own installation, as one mode uses it.
type machine struct {
	*host
	owner, user string
}

func newMachine(t *testing.T, m mode) machine {
	if !*inGuest {
		t.Fatal("this would change the machine; run 'make vagrant-test'")
	}
	h := &host{t: t, mode: m, dir: "/", workspace: "/srv/" + agentUser, env: []string{"ABADGE_SANDBOX_HOME="}}
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(h.execute(h.command(0, "journalctl", "--lines=30", "--identifier=abadge-sandbox")).stdout)
		}
	})
	if m == singleUser {
		h.workspace = "/home/solo/work"
		return machine{h, soloUser, soloUser}
	}
	return machine{h, "root", agentUser}
}

// argvAs starts a program with what a login would give name.
func (m machine) argvAs(name string, argv ...string) []string {
	id, err := account.Lookup(name)
	must(m.t, err)
	dir := "/home/" + name
	if name == "root" {
		dir = "/root"
	}
	return append([]string{"--reuid=" + name, fmt.Sprint("--regid=", id.GID), "--init-groups",
		"env", "-C", dir, "HOME=" + dir, fmt.Sprint("XDG_RUNTIME_DIR=/run/user/", id.UID)}, argv...)
}

// as runs a script as the account name.
func (m machine) as(name, script string) result {
	m.t.Helper()
	r := m.execute(m.command(0, "setpriv", m.argvAs(name, "bash", "-eo", "pipefail", "-c", script)...))
	if r.name = script; strings.Contains(r.stdout+r.stderr, canary) {
		m.t.Errorf("%s printed a value", script)
	}
	return r
}

// sh runs a script as root that must succeed, and returns its output.
func (m machine) sh(format string, a ...any) string {
	m.t.Helper()
	return strings.TrimSpace(m.as("root", fmt.Sprintf(format, a...)).ok())
}

// afterwards undoes a change when the test ends.
func (m machine) afterwards(script string) { m.t.Cleanup(func() { m.sh("%s", script) }) }

func (m machine) systemctl(arguments string) string {
	m.t.Helper()
	if m.mode == singleUser {
		arguments = "--user " + arguments
	}
	return strings.TrimSpace(m.as(m.owner, "systemctl "+arguments+" abadge-sandbox.service").ok())
}

// grants replaces the grants that a test added to policy.d.
func (m machine) grants(tables ...string) {
	m.t.Helper()
	dir := "/etc"
	if m.mode == singleUser {
		dir = "~/.config"
	}
	text := strings.ReplaceAll(strings.Join(tables, ""), `"builder"`, `"`+m.user+`"`)
	m.as(m.owner, fmt.Sprintf("cd %s/abadge-sandbox/policy.d; cat >new <<'END'\n%s\nEND\nmv new test.toml", dir, text)).ok()
}

func (m machine) mcp() *client {
	m.t.Helper()
	argv := []string{"abadge-sandbox", "mcp"}
	if m.mode == singleUser {
		// Clients would try the system's daemon first.
		argv = []string{"sh", "-c", "exec abadge-sandbox --home $XDG_RUNTIME_DIR/abadge-sandbox mcp"}
	}
	return m.connectTo(m.command(0, "setpriv", m.argvAs(m.user, argv...)...), nil, nil)
}

func (m machine) awaitDaemon() {
	m.t.Helper()
	eventually(m.t, "the service is active", func() bool {
		time.Sleep(time.Second)
		return m.systemctl("show --value -p ActiveState") == "active"
	})
}

type guestTest struct {
	name string
	test func(*testing.T, machine)
}

func inOrder(t *testing.T, m mode, tests ...guestTest) {
	for _, g := range tests {
		t.Run(string(m)+"/"+g.name, func(t *testing.T) { g.test(t, newMachine(t, m)) })
	}
}

func TestGuestBeforeReboot(t *testing.T) {
	inOrder(t, multiUser, guestTest{"package", testPackage}, guestTest{"host setup", testHostSetup})
	inOrder(t, singleUser, guestTest{"user service", testUserService})
	for _, m := range []mode{multiUser, singleUser} {
		inOrder(t, m, guestTest{"calls", testCalls}, guestTest{"caps", testCaps}, guestTest{"restart", testRestart})
	}
	inOrder(t, multiUser,
		guestTest{"doctor and sudo", testDoctorSudo},
		guestTest{"agent unit", testAgentUnit},
		guestTest{"restricted namespaces", testRestrictedNamespaces},
		guestTest{"brokered ssh", testSudoOverSSH},
		guestTest{"clone and tarball", testOtherInstalls},
		guestTest{"upgrade and removal", testUpgradeAndRemoval},
		guestTest{"credential", testCredential},
	)
	for _, m := range []mode{multiUser, singleUser} {
		inOrder(t, m, guestTest{"run into the reboot", func(_ *testing.T, m machine) { m.startCounted("reboot") }})
	}
}

func TestGuestAfterReboot(t *testing.T) {
	for _, m := range []mode{multiUser, singleUser} {
		inOrder(t, m, guestTest{"reboot", func(_ *testing.T, m machine) {
			m.awaitDaemon()
			m.ranOnce(m.mcp(), "reboot")
			m.as(m.owner, "abadge-sandbox audit verify").ok()
		}})
	}
	inOrder(t, multiUser, guestTest{"GitHub recipes", testGitHubRecipes}, guestTest{"GitLab recipes", testGitLabRecipes})
}

func testCalls(t *testing.T, m machine) {
	m.grants(grant("a", "open", "token"), grant("write", "brokered", "other", `workspace = "write"`, "output = true"))
	m.as(m.user, "cd "+m.workspace+"; mkdir dir; echo old >file").ok()
	c := m.mcp()
	c.exits(0, holdsValue(canary))
	c.exits(0, shell(`echo "$ABADGE_SECRET" >file; mkdir new; cp file new; mv new newer; grep -q canary newer/file`))
	c.exits(0, args{"itemId": "other", "command": "sh", "args": []string{"-c", "echo made >dir/made"}})
	// The service's own restrictions are inherited by what a sandbox runs.
	c.exits(0, shell(`node -e 'for (let i = 0; i < 1e6; i++);' && python3 -c 'import socket; socket.create_server(("127.0.0.1", 443))'`))
	if got, want := m.sh("cd %s; cat file; ls; stat -c %%U dir/made", m.workspace), "old\ndir\nfile\n"+m.user; got != want {
		t.Errorf("the workspace has %q, want %q", got, want)
	}
	c.refused(wire.PermissionDenied, "use_secret", args{"itemId": "not-granted", "command": "true"})
	if m.mode == multiUser {
		m.as(m.user, "cat /var/lib/abadge-sandbox/key").fails(1, "Permission denied")
	}
}

func testCaps(t *testing.T, m machine) {
	m.grants(grant("tight", "open", "token", `memory = "64MiB"`, "pids = 8"), grant("roomy", "open", "token", `memory = "512MiB"`))
	pid, c := m.systemctl("show --value -p MainPID"), m.mcp()
	// Each process is under the cap and all together are over it, so rlimits would let it pass.
	hog := args{"itemId": "token", "command": "python3", "args": []string{"-S", "-c", `if True:
		import os, sys
		for _ in range(3):
			if os.fork():
				sys.exit(137 if os.wait()[1] else 0)
			globals()[_] = b"x" * (30 << 20)`}}
	forks := shell(`for i in $(seq 16); do sleep 600 & done`)
	c.exits(0, hog.with(args{"grant": "roomy"}))
	c.exits(137, hog.with(args{"grant": "tight"}))
	c.exits(0, forks.with(args{"grant": "roomy"}))
	c.exits(2, forks.with(args{"grant": "tight"}))
	if now := m.systemctl("show --value -p MainPID"); now != pid {
		t.Errorf("the service went from process %s to %s", pid, now)
	}
}

// counted is a call that adds a line to the file id, and then stays.
func counted(id string) args {
	return args{"itemId": "other", "callId": id, "background": true, "command": "sh", "args": []string{"-c", "echo >>" + id + "; exec sleep 86399"}}
}

func (m machine) startCounted(id string) *client {
	m.t.Helper()
	m.grants(grant("a", "open", "token"), grant("write", "brokered", "other", `workspace = "write"`))
	c := m.mcp()
	c.run(counted(id))
	eventually(m.t, "the command runs", func() bool {
		info, err := os.Stat(m.workspace + "/" + id)
		return err == nil && info.Size() > 0
	})
	return c
}

// ranOnce checks, after the daemon was lost, that the call is over for good.
func (m machine) ranOnce(c *client, id string) {
	m.t.Helper()
	if r := call[wire.Run](c, "get_run", args{"callId": id}); r.Status != wire.Unknown && r.Status != wire.Cancelled {
		m.t.Errorf("the run is %s", r.Status)
	}
	// Whether the repeat gets the first result or a refusal, the count below decides.
	_, _ = c.try("use_secret", counted(id))
	c.exits(0, holdsValue(canary))
	if lines := m.sh("wc -l <%s/%s", m.workspace, id); lines != "1" {
		m.t.Errorf("the command ran %s times", lines)
	}
	m.as("root", "pgrep -fx 'sleep 86399'").fails(1, "")
}

func testRestart(_ *testing.T, m machine) {
	c := m.startCounted("restart")
	m.systemctl("restart")
	m.ranOnce(c, "restart")

	c = m.startCounted("crash")
	m.systemctl("kill --kill-who=main --signal=KILL")
	eventually(m.t, "systemd restarts it", func() bool { return m.systemctl("show --value -p NRestarts") == "1" })
	m.awaitDaemon()
	m.ranOnce(c, "crash")
}
