package integration

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"abadge-sandbox/internal/doctor"
)

type checklist struct {
	t        testing.TB
	OK       bool
	Findings []doctor.Finding
}

// examine runs doctor, and checks that its exit status and cures fit its findings.
func examine(h *host) checklist {
	h.t.Helper()
	return checklistOf(h.admin("doctor", "--json"))
}

func checklistOf(r result) checklist {
	r.t.Helper()
	c := decode[checklist](r.t, r.stdout)
	if c.t = r.t; c.OK != (r.code == 0) || c.OK == doctor.Failed(c.Findings) {
		r.t.Fatalf("exit %d with %s", r.code, r.stdout)
	}
	for _, f := range c.Findings {
		if (f.Cure == "") != (f.Status == doctor.OK) {
			r.t.Errorf("want a cure unless it is ok: %+v", f)
		}
	}
	return c
}

// has checks for a finding whose detail or cure holds text.
func (c checklist) has(status doctor.Status, check, text string) checklist {
	c.t.Helper()
	if !slices.ContainsFunc(c.Findings, func(f doctor.Finding) bool {
		return f.Status == status && f.Check == check && strings.Contains(f.Detail+f.Cure, text)
	}) {
		c.t.Errorf("want %s %s with %q, got %+v", status, check, text, c.Findings)
	}
	return c
}

func (c checklist) passes() checklist {
	c.t.Helper()
	if !c.OK {
		c.t.Errorf("doctor failed: %+v", c.Findings)
	}
	return c
}

func TestDoctor(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		examine(h).has(doctor.Fail, "daemon", "does not answer")
		h.setPolicy(grant("g", "open", "token"))
		h.start()
		c := examine(h).passes().has(doctor.OK, "sandbox", "one ran").has(doctor.OK, "workspace", h.workspace).
			has(doctor.Warn, "grant", "is open").has(doctor.Warn, "grant", "no description")
		if h.mode == singleUser {
			c.has(doctor.Warn, "daemon", "single-user mode")
		} else {
			c.has(doctor.OK, "account", "dedicated")
			checklistOf(h.agent("doctor", "--json")).has(doctor.Fail, "daemon", "sudo")
		}
		if text := h.admin("doctor").ok(); !strings.Contains(text, "warn  grant g: is open") || !strings.Contains(text, "cure: ") {
			t.Errorf("got %s", text)
		}

		must(t, os.Chmod(h.home+"/state/key", 0o640))
		must(t, os.Chmod(h.home+"/state", 0o750))
		must(t, os.Remove(h.workspace))
		examine(h).has(doctor.Fail, "files", "chmod 600 "+h.home+"/state/key").
			has(doctor.Fail, "files", "chmod 700 "+h.home+"/state").has(doctor.Fail, "workspace", "install -d")

		must(t, os.Chmod(h.ownerFile("policy.toml", "[agent.x]\nusr = 1"), 0o666))
		examine(h).has(doctor.Fail, "policy", "policy.toml:2").has(doctor.Fail, "files", "chmod 644 "+h.home+"/policy.toml")
	})
}

func TestDoctorOnAWSKeys(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	const aws = `aws = { region = "eu-west-1", services = ["ec2"]%s }`
	h.setPolicy(grant("g", "brokered", "key", `description = "List hosts."`, fmt.Sprintf(aws, "")))
	examine(h).has(doctor.Warn, "grant", "long-lived AWS key")
	h.setPolicy(grant("g", "brokered", "key", `description = "List hosts."`, fmt.Sprintf(aws, `, role_arn = "arn:aws:iam::123456789012:role/read"`)))
	examine(h).has(doctor.OK, "policy", "no grant calls for a warning")
}

func TestDoctorOnABareHost(t *testing.T) {
	t.Parallel()
	h := emptyHost(t, singleUser)
	examine(h).has(doctor.OK, "sandbox", "one ran").has(doctor.Fail, "files", "host setup")
	if entries, _ := os.ReadDir(h.home); len(entries) > 0 {
		t.Errorf("doctor made %v", entries)
	}
}

// What host setup really does is tested in the Vagrant guest, since it makes
// accounts. Every command here is a dry run.
func TestHostSetupPlan(t *testing.T) {
	t.Parallel()
	h := emptyHost(t, multiUser)
	plan := func(flags ...string) result {
		return h.admin(append([]string{"host", "setup", "--dry-run"}, flags...)...)
	}
	r := plan("--agent-user", "agent-never-made")
	for _, step := range []string{"make the account agent-never-made", "make the workspace /srv/agent-never-made", "add the agent", "make the store"} {
		r.fails(0, "would "+step)
	}
	if entries, _ := os.ReadDir(h.home); len(entries) > 0 {
		t.Errorf("a dry run made %v", entries)
	}
	for _, name := range []string{"", "-rf", "0", "a b", "a\"]\n", "../x", strings.Repeat("a", 33)} {
		plan("--agent-user="+name).fails(1, "--agent-user")
	}
	plan("--agent-user=abadge").fails(1, "keeper")
	plan("--agent-user=root").fails(1, "is root")
	plan("--agent-user=nobody").fails(1, "shared")
	plan("--workspace=work").fails(1, "absolute")
	plan("--workspace=/etc").fails(1, "/etc exists")
	plan("--workspace=/tmp/never-made").fails(1, "can change the way to it")
	h.agent("host", "setup", "--dry-run").fails(1, "needs root")
}

func TestNoCureHasRootFollowALink(t *testing.T) {
	t.Parallel()
	h := newHost(t, multiUser)
	h.workspace += "/inner"
	h.setPolicy("")
	must(t, os.Symlink("/usr/local/bin", h.workspace))
	must(t, os.Symlink("/etc/passwd", h.home+"/state/link"))
	c := examine(h).has(doctor.Fail, "workspace", "never as root").has(doctor.Fail, "files", "remove it")
	if cures := fmt.Sprint(c.Findings); strings.Contains(cures, "install -d") || strings.Contains(cures, "chown") {
		t.Errorf("the cures: %s", cures)
	}
}
