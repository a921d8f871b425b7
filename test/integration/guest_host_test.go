//go:build guest

package integration

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"abadge-sandbox/internal/doctor"
)

// addItems stores canary as "token" with no command line that holds it.
func (m machine) addItems() {
	m.t.Helper()
	must(m.t, os.WriteFile("/run/canary", []byte(canary), 0o644))
	m.as(m.owner, "abadge-sandbox item add token </run/canary; echo x | abadge-sandbox item add other").ok()
}

func (m machine) doctor() checklist {
	m.t.Helper()
	return checklistOf(m.as(m.owner, "abadge-sandbox doctor --json"))
}

func testPackage(_ *testing.T, m machine) {
	m.sh(`[ "$(stat -fc %%T /sys/fs/cgroup)" = cgroup2fs ]
		id abadge
		man abadge-sandbox-host-setup | grep agent-user
		bash -c '. /usr/share/bash-completion/bash_completion; _completion_loader abadge-sandbox; complete -p abadge-sandbox' | grep __start_abadge
		systemd-analyze verify --man=no abadge-sandbox.service
		systemctl is-active apparmor`)
	m.as("root", "systemctl is-active abadge-sandbox").fails(3, "")
}

func testHostSetup(t *testing.T, m machine) {
	state := func() string {
		return m.sh(`find /etc/passwd /etc/group /etc/abadge* /etc/systemd/system /srv /home -printf '%%p %%u %%m %%T@\n' 2>&1 || true
			cksum /var/lib/abadge-sandbox/key 2>&1 || true; systemctl show -p MainPID abadge-sandbox`)
	}
	before := state()
	m.as("vagrant", "sudo abadge-sandbox host setup --dry-run").fails(0, "would enable and start")
	m.as("vagrant", "sudo abadge-sandbox host setup --agent-user vagrant").fails(1, "administrator")
	if state() != before {
		t.Error("a dry run or a refusal changed the host")
	}
	snippet := m.as("vagrant", "sudo abadge-sandbox host setup").ok()
	servers := decode[struct {
		McpServers map[string]struct{ Command string }
	}](t, snippet).McpServers
	if servers["abadge-sandbox"].Command != "/usr/bin/abadge-sandbox" {
		t.Errorf("the snippet is %s", snippet)
	}
	// With no waiting: the service counts as started only once it serves.
	m.as(agentUser, "abadge-sandbox status | grep 'agent  *agent-2501'").ok()
	before = state()
	m.as("vagrant", "sudo abadge-sandbox host setup").fails(0, "Nothing to change")
	if state() != before {
		t.Error("the second run changed the host")
	}
	if user := m.sh("ps -o user= -p %s", m.systemctl("show --value -p MainPID")); user != "abadge" {
		t.Errorf("the keeper runs as %s", user)
	}
	m.doctor().passes().has(doctor.OK, "cgroups", "").has(doctor.OK, "sudo", "no rights")
	m.addItems()
}

func testUserService(_ *testing.T, m machine) {
	m.sh("useradd --create-home solo; loginctl enable-linger solo; systemctl start user@$(id -u solo)")
	m.as(soloUser, `mkdir work; abadge-sandbox init
		printf '[agent.solo]\nuser = "solo"\nworkspace = "/home/solo/work"\n' >>.config/abadge-sandbox/policy.toml`).ok()
	m.addItems()
	m.systemctl("enable --now")
	m.doctor().passes().has(doctor.OK, "cgroups", "").has(doctor.Warn, "daemon", "single-user")
}

func (m machine) sudoers(user, rights string) {
	m.t.Helper()
	m.sh("echo '%s ALL=(root) %s' >/etc/sudoers.d/%[1]s", user, rights)
	m.afterwards("rm -f /etc/sudoers.d/" + user)
}

func testDoctorSudo(_ *testing.T, m machine) {
	m.grants()
	m.sudoers(agentUser, "NOPASSWD: ALL")
	m.doctor().has(doctor.Fail, "sudo", "every command")
	m.sudoers(agentUser, "NOPASSWD: /usr/bin/systemctl restart app.service")
	m.doctor().passes().has(doctor.OK, "sudo", "systemctl restart app.service")

	m.sudoers(agentUser, "NOPASSWD:SETENV: /usr/bin/python3 -V, /srv/agent-2501/deploy now")
	m.sh("groupadd docker; gpasswd --add agent-2501 docker")
	m.afterwards("groupdel docker")
	m.doctor().has(doctor.Fail, "sudo", "shell").has(doctor.Fail, "sudo", "setenv").
		has(doctor.Fail, "sudo", "can change /srv/agent-2501").has(doctor.Fail, "account", "docker")
}

func testAgentUnit(t *testing.T, m machine) {
	m.grants(grant("a", "open", "token"))
	m.doctor().passes().has(doctor.Warn, "hidepid", "every account")
	m.sh(`cp /usr/share/abadge-sandbox/agent-2501.service /etc/systemd/system
		printf '#!/bin/sh\n%%s\n' 'abadge-sandbox run --item token -- true && ps -eo user= >seen; mv seen done; exec sleep 600' >/usr/local/bin/my-agent
		chmod +x /usr/local/bin/my-agent; systemctl start agent-2501`)
	m.afterwards("systemctl stop agent-2501")
	var seen []byte
	eventually(t, "the agent has made its call", func() bool {
		seen, _ = os.ReadFile(m.workspace + "/done")
		return seen != nil
	})
	if strings.Contains(string(seen), "root") || !strings.Contains(string(seen), "agent") {
		t.Errorf("the agent saw processes of %q", seen)
	}
	m.doctor().passes().has(doctor.OK, "hidepid", "each running process")

	m.sh("systemd-run --unit=exposed --uid=agent-2501 -p Type=exec sleep 600")
	m.afterwards("systemctl stop exposed")
	m.as(agentUser, "ps -eo user= | grep root").ok()
	m.doctor().has(doctor.Fail, "hidepid", "can read the arguments")
	m.sh("mount -o remount,hidepid=invisible /proc")
	m.afterwards("mount -o remount,hidepid=off /proc")
	m.doctor().passes().has(doctor.OK, "hidepid", "hides")
	m.mcp().exits(0, holdsValue(canary))
}

// privateRun is a script that uses a secret through program with no daemon, in
// a new directory, and exits 0 if the command got it.
func privateRun(program string) string {
	return `cd "$(mktemp -d)"; printf '[item.t]\nenv = "T"\n[grant.g]\nlevel = "open"\nitem = "t"\n' >p.toml
		T=42 ` + program + ` run --policy p.toml --item t -- sh -c 'test $ABADGE_SECRET = 42'`
}

func testRestrictedNamespaces(t *testing.T, m machine) {
	m.as(soloUser, privateRun("abadge-sandbox")).ok()
	for _, sysctl := range []string{"kernel.unprivileged_userns_clone", "user.max_user_namespaces"} {
		before := m.sh("sysctl -n %s; sysctl -q %[1]s=0", sysctl)
		r := m.as(soloUser, privateRun("abadge-sandbox"))
		m.sh("sysctl %s=%s", sysctl, before)
		r.fails(125, sysctl)
	}

	// This is what Ubuntu 24.04 does to a program with no profile: it may make a
	// user namespace, and has no capabilities there.
	m.sh(`echo 'profile no-capabilities flags=(attach_disconnected) {
		file, network, unix, signal, ptrace, mount, umount, pivot_root, audit deny capability, }' | apparmor_parser --replace`)
	const confined = "aa-exec -p no-capabilities "
	m.as(soloUser, confined+"unshare --user true").ok()
	r := m.as(soloUser, privateRun(confined+"abadge-sandbox"))
	r.fails(125, "/etc/apparmor.d/abadge-sandbox")
	r.fails(125, "sudo")
	checklistOf(m.as(soloUser, confined+"abadge-sandbox doctor --json")).has(doctor.Fail, "sandbox", "/etc/apparmor.d/abadge-sandbox")
}

func testSudoOverSSH(t *testing.T, m machine) {
	m.sh(`useradd --create-home ops; install -d -o ops /home/ops/.ssh
		ssh-keygen -q -t ed25519 -N '' -f /root/ops; install -o ops /root/ops.pub /home/ops/.ssh/authorized_keys
		abadge-sandbox item add ops-key --kind ssh_key --field private_key=@/root/ops; rm /root/ops
		echo "managed.test $(cat /etc/ssh/ssh_host_ed25519_key.pub)" >/etc/abadge-sandbox/known_hosts
		systemd-run --unit=app sleep 86400; systemd-run --unit=db sleep 86400`)
	m.afterwards("systemctl stop app db")
	m.sudoers("ops", "NOPASSWD: /usr/bin/systemctl restart app.service")
	const ssh = `ssh = { hosts = ["ops@managed.test:22"], known_hosts = "/etc/abadge-sandbox/known_hosts"%s }`
	m.grants(
		grant("listed", "brokered", "ops-key", "output = true", fmt.Sprintf(ssh, `, commands = [["sudo", "systemctl", "restart", "app.service"]]`)),
		grant("any", "brokered", "ops-key", "output = true", fmt.Sprintf(ssh, "")),
		"[network]\nhosts = { \"managed.test\" = \"127.0.0.1\" }\n")
	pid := func(unit string) string { return m.sh("systemctl show -p MainPID %s", unit) }
	app, db, c := pid("app"), pid("db"), m.mcp()
	remote := func(grant, command string) args {
		return args{"itemId": "ops-key", "grant": grant, "command": "ssh", "args": []string{"ops@managed.test", command}}
	}
	c.exits(0, remote("listed", "sudo systemctl restart app.service"))
	// The grant refuses the other unit, and so does sudo where the grant does not.
	for _, tt := range [][3]string{
		{"listed", "sudo systemctl restart db.service", "abadge-sandbox"},
		{"listed", "sudo systemctl restart app.service db.service", "abadge-sandbox"},
		{"any", "sudo -n systemctl restart db.service", "sudo: "},
	} {
		r := c.run(remote(tt[0], tt[1]))
		if text := c.output(r, "stderr"); *r.ExitCode == 0 || !strings.Contains(text, tt[2]) {
			t.Errorf("%q: exit %d, %s", tt, *r.ExitCode, text)
		}
	}
	if pid("app") == app || pid("db") != db {
		t.Errorf("want only app restarted; app had %s and db %s", app, db)
	}
	m.sh("abadge-sandbox audit --json | grep db.service")
}

func testOtherInstalls(_ *testing.T, m machine) {
	m.sh("cp -a %s/clone/opt/clone /opt; mkdir /opt/tarball; tar -C /opt/tarball -xf %[1]s/package.tar.gz", payload)
	m.sh("grep ExecStart=/opt/clone/bin/ /opt/clone/lib/systemd/system/abadge-sandbox.service")
	for _, prefix := range []string{"/usr", "/opt/clone", "/opt/tarball"} {
		for _, user := range []string{"root", soloUser} {
			m.as(user, privateRun(prefix+"/bin/abadge-sandbox")).ok()
		}
	}
}

func testUpgradeAndRemoval(t *testing.T, m machine) {
	m.grants(grant("a", "open", "token"))
	pid := m.systemctl("show --value -p MainPID")
	m.sh("dpkg --install %s/package.deb", payload)
	if now := m.systemctl("show --value -p MainPID"); now == pid || now == "0" {
		t.Errorf("the upgrade took the service from process %s to %s", pid, now)
	}
	m.sh("dpkg --purge abadge-sandbox; [ ! -e /usr/bin/abadge-sandbox ]")
	m.as("root", "pgrep --uid abadge").fails(1, "")
	m.sh("dpkg --install %s/package.deb; abadge-sandbox host setup", payload)
	m.mcp().exits(0, holdsValue(canary))
}

// testCredential follows docs/install.md and docs/backup.md. It leaves the key
// as a credential, for the reboot.
func testCredential(_ *testing.T, m machine) {
	const (
		seal = `systemd-creds encrypt /var/lib/abadge-sandbox/key /etc/credstore.encrypted/abadge-sandbox.key
			shred -u /var/lib/abadge-sandbox/key; systemctl restart abadge-sandbox`
		withKey = "systemd-run --quiet --pipe --same-dir -p LoadCredentialEncrypted=abadge-sandbox.key abadge-sandbox"
	)
	m.grants(grant("a", "open", "token"))
	m.sh("mkdir -p /etc/credstore.encrypted; %s", seal)
	m.mcp().exits(0, holdsValue(canary))
	m.as("root", "echo words | abadge-sandbox backup --passphrase backup.age").fails(1, "systemd credential")
	m.sh("systemctl stop abadge-sandbox; %s rekey; %s", withKey, seal)
	m.mcp().exits(0, holdsValue(canary))
}
