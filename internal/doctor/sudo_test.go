package doctor

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

var agent = Account{Name: "agent-2501", UID: 2501, Groups: map[int]string{2501: "agent-2501"}}

// expect checks that there is one finding, with this status and text.
func expect(t *testing.T, findings []Finding, status Status, text string) {
	t.Helper()
	if len(findings) != 1 {
		t.Fatalf("want one finding, got %+v", findings)
	}
	f := findings[0]
	if f.Status != status || !strings.Contains(f.Detail, text) || (f.Cure == "") != (status == OK) {
		t.Errorf("want %s with %q, and a cure unless ok; got %+v", status, text, f)
	}
	if Failed(findings) != (status == Fail) {
		t.Errorf("Failed is %v for %s", Failed(findings), status)
	}
}

// listing lays out rights as sudo 1.9.13 prints them.
func listing(defaults, scoped, options, command string) string {
	return "Matching Defaults entries for agent-2501 on guest:\n" +
		`    env_reset, secure_path=/usr/sbin\:/usr/bin, ` + defaults + "\n\n" +
		"Runas and Command-specific defaults for agent-2501:\n" +
		"    Defaults>root use_pty    Defaults!/usr/bin/id " + scoped + "\n\n" +
		"User agent-2501 may run the following commands on guest:\n\n" +
		"Sudoers entry:\n    RunAsUsers: root\n    Options: " + options + "\n" +
		"    Commands:\n\t!/usr/bin/su\n\t" + command + "\n"
}

func TestSudoCommands(t *testing.T) {
	dir := t.TempDir()
	alias := filepath.Join(dir, "harmless")
	if err := os.Symlink("/bin/sh", alias); err != nil {
		t.Fatal(err)
	}
	for _, tt := range []struct {
		command string
		status  Status
		text    string
	}{
		{"/usr/bin/systemctl restart app.service", OK, "only exact commands: /usr/bin/systemctl restart app.service"},
		{"/usr/bin/systemctl --no-pager status app.service", OK, "only exact"},
		{`/usr/bin/id ""`, OK, "only exact"},
		{"/usr/bin/find /var/log -name old -delete", OK, "only exact"},
		{"list", OK, "only exact"},
		{"/usr/bin/systemctl ^restart [a-z]+$", Warn, "regular expression"},
		{"ALL", Fail, "every command"},
		{"sha256:e3b0c442, sha224:d14a028c ALL", Fail, "every command"},
		{"/usr/sbin/", Fail, "more than one program"},
		{"/usr/bin/* -h", Fail, "more than one program"},
		{"^/usr/bin/(id|sh)$ -u", Fail, "more than one program"},
		{"/bin/bash /usr/local/bin/deploy", Fail, "shell"},
		{"sha256:e3b0c442 /usr/bin/python3.11 -V", Fail, "shell"},
		{alias + " -x", Fail, "shell"},
		{"sudoedit /etc/motd", Fail, "shell"},
		{"/usr/bin/abadge-sandbox status", Fail, "shell"},
		{`/usr/bin/find /var -exec id \;`, Fail, "shell"},
		{"/usr/bin/systemctl edit app.service", Fail, "shell"},
		{"/usr/bin/systemctl status app.service", Fail, "--no-pager"},
		{"/usr/bin/systemctl list-units", Fail, "--no-pager"},
		{"/usr/bin/journalctl -u app", Fail, "--no-pager"},
		{"/usr/bin/systemctl", Fail, "any arguments"},
		{"/usr/bin/systemctl restart app-*", Fail, "wildcard"},
		{"/tmp/not-there-yet --now", Fail, "can change /tmp"},
		{"/usr/sbin/nginx --conf=/tmp/not-there-yet", Fail, "can change /tmp"},
	} {
		t.Run(tt.command, func(t *testing.T) {
			expect(t, judgeSudo(agent, listing("use_pty", "use_pty", "!authenticate", tt.command)), tt.status, tt.text)
		})
	}
}

func TestSudoSettings(t *testing.T) {
	for _, tt := range []struct {
		defaults, scoped, options string
		status                    Status
	}{
		{`env_keep+="LANG TZ"`, "!setenv", "!authenticate, !setenv", OK},
		{"env_keep-=LD_PRELOAD", "use_pty", "noexec", OK},
		{"!env_reset", "use_pty", "noexec", Fail},
		{`env_keep+="LANG LD_PRELOAD"`, "use_pty", "noexec", Fail},
		{"use_pty", "env_keep+=BASH_ENV", "noexec", Fail},
		{"use_pty", "setenv", "noexec", Fail},
		{"use_pty", "use_pty", "!authenticate, setenv", Fail},
	} {
		t.Run(tt.defaults+tt.scoped+tt.options, func(t *testing.T) {
			expect(t, judgeSudo(agent, listing(tt.defaults, tt.scoped, tt.options, "/usr/bin/id -u")), tt.status, "")
		})
	}
}

func TestSudoWithoutEntries(t *testing.T) {
	expect(t, judgeSudo(agent, "User agent-2501 is not allowed to run sudo on guest.\n"), OK, "no rights")
	expect(t, judgeSudo(agent, ""), Fail, "did not list")
	expect(t, judgeSudo(agent, "User agent-2501 may run the following commands on guest:\n    (ALL) ALL\n"), Fail, "did not list")
}
