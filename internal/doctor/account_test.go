package doctor

import (
	"testing"
	"testing/fstest"
)

func TestAccount(t *testing.T) {
	expect(t, CheckAccount(agent), OK, "dedicated")
	expect(t, CheckAccount(Account{Name: "toor"}), Fail, "is root")
	expect(t, CheckAccount(Account{Name: "ops", UID: 1000, Invoker: true}), Fail, "administrator")
	expect(t, CheckAccount(Account{Name: "nobody", UID: 65534}), Fail, "shared")
	expect(t, CheckAccount(Account{Name: "ops", UID: 1000, HasPassword: true}), Warn, "password")
	for _, group := range []string{"sudo", "wheel", "docker", "lxd", "disk", "systemd-journal", "abadge"} {
		a := Account{Name: "agent", UID: 2501, Groups: map[int]string{100: "users", 999: group}}
		expect(t, CheckAccount(a), Fail, "the group "+group)
	}
}

func TestLookupAccount(t *testing.T) {
	t.Setenv("SUDO_UID", "0")
	a, err := LookupAccount(0)
	if err != nil || a.Name != "root" || a.Groups[0] != "root" || !a.Invoker {
		t.Errorf("got %+v, %v", a, err)
	}
}

func TestHasPassword(t *testing.T) {
	const shadow = "locked:!$y$j9T$x:1::\nsystem:*:1::\nperson:$y$j9T$x:1::\nempty::1::\n"
	for name, want := range map[string]bool{"locked": false, "system": false, "person": true, "empty": true, "per": false} {
		if got := hasPassword(shadow, name); got != want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestProc(t *testing.T) {
	const (
		open   = "22 1 0:20 / /proc rw - proc proc rw\n"
		hidden = "23 22 0:21 / /proc rw - proc proc rw,hidepid=invisible\n"
		exempt = "23 22 0:21 / /proc rw - proc proc rw,gid=2501,hidepid=invisible\n"
	)
	for _, tt := range []struct {
		name, host, process string
		status              Status
		text                string
	}{
		{"hidden on the host", hidden, "", OK, "hides"},
		{"open, agent not running", open, "", Warn, "every account"},
		{"open, agent running", open, open, Fail, "process 77"},
		{"agent in a unit", open, open + hidden, OK, "each running process"},
		{"agent with a /proc of its own", hidden, hidden + open, Fail, "process 77"},
		{"agent in the exempt group", exempt, exempt, Fail, "process 77"},
	} {
		t.Run(tt.name, func(t *testing.T) {
			proc := fstest.MapFS{
				"self/mountinfo": {Data: []byte(tt.host)},
				"5/status":       {Data: []byte("Name:\tother\nUid:\t25010\t2501\t0\t0\n")},
				"5/mountinfo":    {Data: []byte(open)},
			}
			if tt.process != "" {
				proc["77/status"] = &fstest.MapFile{Data: []byte("Name:\tagent\nUid:\t2501\t2501\t2501\t2501\n")}
				proc["77/mountinfo"] = &fstest.MapFile{Data: []byte(tt.process)}
			}
			expect(t, checkProc(proc, agent), tt.status, tt.text)
		})
	}
}
