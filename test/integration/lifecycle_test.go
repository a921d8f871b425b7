package integration

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/wire"
)

// effect is a grant under which a command's writes can be counted, and the command.
var (
	effectGrant = grant("effect", "brokered", "token", `workspace = "write"`, `output = true`, `rate = "100000/s"`)
	effect      = shell("echo >>count")
)

func (h *host) effects() int {
	data, _ := os.ReadFile(h.workspace + "/count")
	return len(data)
}

// together makes n calls at once, and counts the codes that come back.
func (c *client) together(n int, arguments args) map[wire.Code]int {
	var mu sync.Mutex
	var calls sync.WaitGroup
	codes := map[wire.Code]int{}
	for range n {
		calls.Go(func() {
			code := wire.Code("ok")
			if _, refusal := c.try("use_secret", arguments); refusal != nil {
				code = refusal.Code
			}
			mu.Lock()
			defer mu.Unlock()
			codes[code]++
		})
	}
	calls.Wait()
	return codes
}

func TestRevocationEndsRunsMountsAndOutput(t *testing.T) {
	soon := func() string {
		return effectGrant + "expires = " + time.Now().Add(300*time.Millisecond).Format(time.RFC3339Nano)
	}
	for name, c := range map[string]struct {
		revoke func(h *host)
		code   wire.Code
		event  string
	}{
		"withdrawn": {func(h *host) { h.setPolicy("") }, wire.PermissionDenied, "mount.revoke"},
		"expired":   {func(h *host) { h.setPolicy(soon()) }, wire.PermissionExpired, "mount.expire"},
		"removed":   {func(h *host) { h.admin("item", "rm", "token").ok() }, wire.ItemNotFound, "mount.revoke"},
		"locked":    {func(h *host) { h.admin("lock").ok() }, wire.StoreLocked, "mount.revoke"},
		"invalid":   {func(h *host) { h.setPolicy("[oops") }, wire.PolicyInvalid, "mount.revoke"},
		"narrowed":  {func(h *host) { h.setPolicy(effectGrant + `commands = [["/bin/true"]]`) }, wire.CommandDenied, "mount.revoke"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := anyHost(t)
			agent := h.serve(effectGrant)
			printed := agent.exits(0, shell("echo kept"))
			agent.output(printed, "stdout")
			call[wire.Mount](agent, "mount_secret", args{"itemId": "token"})
			run := agent.run(sleeper)
			command := h.awaitRunning(sleeperLine)

			c.revoke(h)
			if r := agent.wait(run); r.Status != wire.Revoked || alive(command) {
				t.Errorf("the run: %+v", r)
			}
			agent.refused(c.code, "use_secret", effect)
			if _, refusal := agent.try("read_output", args{"runId": printed.RunID}); refusal == nil {
				t.Error("the output can still be read")
			}
			eventually(t, "the mount's end is audited", func() bool { return len(h.audit("--event", c.event)) == 1 })
			if rows := h.audit("--event", "run.end", "--result", "revoked"); len(rows) != 1 {
				t.Errorf("revoked runs in the audit log: %+v", rows)
			}

			// Granting it again brings nothing back.
			h.setPolicy(effectGrant)
			h.admin("unlock").ok()
			agent.refused(wire.PermissionDenied, "read_output", args{"runId": printed.RunID})
		})
	}
}

func TestChangesHoldFromTheNextCall(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		c := h.serve(grant("long", "open", "token", `env = "LONG"`, `delivery = ["file"]`))
		run := c.run(sleeper)
		h.addItem("other", "0")
		dropIn, target := h.home+"/policy.d/other.toml", h.dir+"/linked.toml"
		allow := grant("other", "open", "other")
		use := shell("exit $ABADGE_SECRET").with(args{"itemId": "other"})
		for i, save := range []func(text string){
			func(text string) { h.write(dropIn, text, h.ownerUID, 0o600) },
			func(text string) { must(t, os.WriteFile(dropIn, []byte(text), 0)) },
			func(text string) {
				h.write(target, text, h.ownerUID, 0o600)
				if _, err := os.Readlink(dropIn); err != nil {
					must(t, os.Remove(dropIn))
					must(t, os.Symlink(target, dropIn))
				}
			},
		} {
			h.adminWith(fmt.Sprint(i), "item", "update", "other").ok()
			for range 3 {
				save(allow)
				c.exits(i, use)
				save("# nothing")
				c.refused(wire.PermissionDenied, "use_secret", use)
			}
			save("[grant")
			if r := c.refused(wire.PolicyInvalid, "list_items", nil); strings.Contains(r.Message+r.Hint, h.dir) {
				t.Errorf("the refusal has a path of the daemon's: %+v", r)
			}
			save("")
		}
		// None of that concerned the first grant, and neither does its description.
		h.setPolicy(grant("long", "open", "token", `env = "LONG"`, `delivery = ["file"]`, `description = "new"`))
		if r := call[wire.Run](c, "get_run", args{"runId": run.RunID, "waitSeconds": 1}); r.Status != wire.Running {
			t.Errorf("an unaffected run: %+v", r)
		}
		if rows := h.audit("--event", "policy.change", "-n", "4"); !strings.Contains(fmt.Sprint(rows), "removed other") {
			t.Errorf("policy changes in the audit log: %+v", rows)
		}
	})
}

func TestMaxUsesIsExactAndDurable(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	c := h.serve(effectGrant+"max_uses = 7", open())
	c.refused(wire.ValidationError, "use_secret", effect.with(args{"cwd": "/"}))
	if codes := c.together(40, effect); codes["ok"] != 7 || codes[wire.PermissionExpired] != 33 || h.effects() != 7 {
		t.Errorf("%v, and %d effects", codes, h.effects())
	}
	h.kill()
	h.start()
	// The open grant would admit it, but it exposes more.
	c.refused(wire.PermissionExpired, "use_secret", effect)
	c.exits(0, effect.with(args{"grant": "scripts"}))
	if g := call[wire.Grants](c, "list_grants", nil).Grants[0]; g.Usable || *g.UsesLeft != 0 || !strings.Contains(g.Reason, "used up") {
		t.Errorf("list_grants: %+v", g)
	}
}

func TestRate(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	c := h.serve(grant("slow", "brokered", "token", `rate = "3/d"`), open())
	if codes := c.together(10, shell("true")); codes["ok"] != 3 || codes[wire.RateLimited] != 7 {
		t.Errorf("%v", codes)
	}
	if r := c.refused(wire.RateLimited, "use_secret", shell("true")); r.Meta.RetryAfterSeconds < 3600 || !strings.Contains(r.Message, "3/d") {
		t.Errorf("%+v", r)
	}
}

func TestTheQueue(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	h.addItem("blocker", "x")
	blockers := grant("blockers", "open", "blocker")
	c := h.serve(effectGrant, blockers)
	var runs []wire.Run
	for range 16 {
		runs = append(runs, c.run(sleeper.with(args{"itemId": "blocker"})))
	}
	c.refused(wire.PermissionDenied, "use_secret", effect.with(args{"itemId": "absent"}))
	done := make(chan map[wire.Code]int)
	go func() { done <- c.together(257, effect) }()
	eventually(t, "one call finds the queue full", func() bool { return strings.Contains(h.log.String(), "256 waiting") })

	// The others passed the gate on arrival, and must pass it again.
	h.setPolicy(blockers)
	call[wire.Run](c, "cancel_run", args{"runId": runs[0].RunID})
	if codes := <-done; codes[wire.RateLimited] != 1 || codes[wire.PermissionDenied] != 256 || h.effects() != 0 {
		t.Errorf("%v, and %d effects", codes, h.effects())
	}
	h.setPolicy(effectGrant + blockers)
	if codes := c.together(5, effect); codes["ok"] != 5 {
		t.Errorf("through the one free slot: %v", codes)
	}
}

func TestACallIDRunsOnce(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		c := h.serve()
		once := shell("sleep 0.2; echo >>count; exit 3").with(args{"callId": "deploy-1"})
		c.refused(wire.PermissionDenied, "use_secret", once)
		c.refused(wire.RunNotFound, "get_run", args{"callId": "deploy-1"})
		h.setPolicy(effectGrant)
		if codes := c.together(20, once); codes["ok"] != 20 {
			t.Errorf("%v", codes)
		}
		first := c.exits(3, once)
		h.kill()
		c.refused("", "use_secret", once)
		h.start()
		if again := c.exits(3, once); again.RunID != first.RunID || again.DurationMs != first.DurationMs || h.effects() != 1 {
			t.Errorf("after a restart: %+v, and %d effects", again, h.effects())
		}
		c.refused(wire.Conflict, "use_secret", once.with(args{"stdin": "other"}))
		c.refused(wire.Conflict, "use_secret", effect.with(args{"callId": "deploy-1"}))
	})
}

// A client that gives up on long calls, and sends no progress token, still gets
// the result, even through another front.
func TestBackground(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		c := h.serve(effectGrant)
		run := c.run(shell("echo >>count; echo early; until test -e go; do sleep 0.05; done; exit 6").with(args{"background": true}))
		if run.Status != wire.Running || run.ExitCode != nil {
			t.Fatalf("at the start: %+v", run)
		}
		c.session.Close()
		c = h.connect()
		eventually(t, "output shows while it runs", func() bool {
			page := call[wire.Output](c, "read_output", args{"runId": run.RunID})
			return page.Text == "early\n" && page.NextOffset != nil
		})
		if r := call[wire.Run](c, "get_run", args{"runId": run.RunID, "waitSeconds": 0.1}); r.Status != wire.Running {
			t.Errorf("meanwhile: %+v", r)
		}
		h.workFile("go", "")
		if r := c.wait(run); r.Status != wire.Exited || *r.ExitCode != 6 || h.effects() != 1 {
			t.Errorf("at the end: %+v", r)
		}
		if r := call[wire.Run](c, "cancel_run", args{"runId": run.RunID}); r.Status != wire.Exited {
			t.Errorf("cancelled too late: %+v", r)
		}
		run = c.run(sleeper)
		command := h.awaitRunning(sleeperLine)
		if r := call[wire.Run](c, "cancel_run", args{"runId": run.RunID}); r.Status != wire.Cancelled || alive(command) {
			t.Errorf("cancelled: %+v", r)
		}
	})
}

func TestLockAndPassphrase(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		c := h.serve(open())
		h.admin("lock").ok()
		h.kill()
		h.start()
		c.refused(wire.StoreLocked, "use_secret", shell("true"))
		c.refused(wire.StoreLocked, "mount_secret", args{"itemId": "token"})
		h.admin("unlock").ok()
		c.exits(0, shell("true"))

		h = emptyHost(t, h.mode)
		h.adminWith("correct horse\n", "init", "--passphrase").ok()
		c = h.serve(open())
		if _, err := os.Stat(h.home + "/state/key"); err == nil || !h.status().Locked {
			t.Error("there is a key file, or the daemon is not locked")
		}
		h.adminWith("wrong", "unlock").fails(1, "wrong passphrase")
		c.refused(wire.StoreLocked, "use_secret", shell("true"))
		h.adminWith("correct horse\r\n", "unlock").ok()
		c.exits(0, shell(holds("$ABADGE_SECRET", canary)))
		h.adminWith("next", "item", "update", "token").fails(1, "--passphrase-file")
	})
}

func TestAPolicyBehindALinkThatIsRepointed(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		for release, text := range map[string]string{"one": open(), "two": ""} {
			h.mkdir(h.dir+"/"+release, h.ownerUID)
			h.write(h.dir+"/"+release+"/g.toml", text, h.ownerUID, 0o600)
		}
		must(t, os.Symlink("one", h.dir+"/current"))
		must(t, os.Symlink(h.dir+"/current/g.toml", h.home+"/policy.d/g.toml"))
		c := h.serve()
		c.exits(0, shell("true"))
		h.execute(h.command(os.Geteuid(), "ln", "-sfn", "two", "current")).ok()
		c.refused(wire.PermissionDenied, "use_secret", shell("true"))
		must(t, os.Rename(h.dir+"/two", h.dir+"/old"))
		c.refused(wire.PolicyInvalid, "use_secret", shell("true"))
		must(t, os.Rename(h.dir+"/one", h.dir+"/two"))
		c.exits(0, shell("true"))
	})
}

func TestThePolicyHoldsWithNoInotify(t *testing.T) {
	t.Parallel()
	h := newHost(t, singleUser)
	h.addItem("token", canary)
	h.setPolicy(open())
	// The limit is per user namespace, so it can be set in one made for the test.
	h.startCommand(h.command(h.ownerUID, "unshare", "--map-current-user", "--keep-caps", "sh", "-c",
		`echo 0 >/proc/sys/user/max_inotify_instances && exec "$0" daemon`, binary))
	c := h.connect()
	c.exits(0, shell("true"))
	h.setPolicy("")
	c.refused(wire.PermissionDenied, "use_secret", shell("true"))
	if !strings.Contains(h.log.String(), "cannot watch the policy") {
		t.Error("the daemon does not say so")
	}
}

// The kernel holds an execve back for 45 seconds while the program's owner has a
// lease on it. Ending a mount of such a run must not wait for that.
func TestAStalledStartDelaysNothingElse(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	c := h.serve(effectGrant)
	program, err := os.OpenFile(h.workFile("stalls", "#!/bin/sh\n"), os.O_RDWR, 0)
	must(t, err)
	defer program.Close()
	_, err = unix.FcntlInt(program.Fd(), unix.F_SETLEASE, unix.F_WRLCK)
	must(t, err)
	id := call[wire.Mount](c, "mount_secret", args{"itemId": "token"}).MountID
	go func() { _, _ = c.try("use_secret", args{"command": "./stalls", "mountIds": []string{id}}) }()
	breaking := func() bool {
		lease, _ := unix.FcntlInt(program.Fd(), unix.F_GETLEASE, 0)
		return lease != unix.F_WRLCK
	}
	eventually(t, "the start is held up", breaking)
	call[wire.Released](c, "release_mount", args{"mountId": id})
	if rows := h.audit("--event", "run.end"); len(rows) > 0 || h.status().Load.Runs != 1 {
		t.Errorf("the release waited for the run: %+v", rows)
	}
}
