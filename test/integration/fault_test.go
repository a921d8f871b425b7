package integration

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"abadge-sandbox/internal/wire"
)

func TestACorruptOrSwappedRow(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	for _, label := range []string{"cut", "flipped", "swapped", "relabelled", "rolled", "prod"} {
		h.addItem("p/"+label, canary)
	}
	h.addItem("other/secret", canary)
	c := h.serve(open(), "[grant.p]\nlevel = 'open'\nagent = 'builder'\nprofile = 'p'")
	h.tamper("items.db", `
		UPDATE items SET payload = substr(payload, 1, length(payload) - 20) WHERE label = 'cut';
		UPDATE items SET payload = CAST(substr(payload, 1, length(payload) - 4) || x'01020304' AS BLOB) WHERE label = 'flipped';
		UPDATE items SET payload = (SELECT payload FROM items WHERE label = 'prod') WHERE label = 'swapped';
		UPDATE items SET label = 'renamed' WHERE label = 'relabelled';
		UPDATE items SET version = 2 WHERE label = 'rolled';
		UPDATE items SET profile = 'p' WHERE label = 'secret'`)
	for _, label := range []string{"cut", "flipped", "swapped", "renamed", "rolled", "secret"} {
		c.refused(wire.IntegrityError, "use_secret", shell("true").with(args{"itemId": "p/" + label}))
	}
	c.exits(0, shell("true").with(args{"itemId": "p/prod"}))
	if list := h.admin("item", "list").ok(); strings.Count(list, "(damaged)") != 6 {
		t.Errorf("item list:\n%s", list)
	}
	h.adminWith("x", "item", "update", "p/cut").fails(1, "--replace")
	h.adminWith("x", "item", "update", "p/cut", "--replace").ok()
	c.exits(0, shell("true").with(args{"itemId": "p/cut"}))
}

func TestStateThatCannotBeUsed(t *testing.T) {
	for name, c := range map[string]struct {
		damage func(h *host)
		says   string
	}{
		"newer store": {func(h *host) { h.tamper("items.db", "PRAGMA user_version = 99") }, "format version 99"},
		"newer log":   {func(h *host) { h.tamper("audit.db", "PRAGMA user_version = 99") }, "upgrade abadge-sandbox"},
		"no log":      {func(h *host) { must(h.t, os.Remove(h.home+"/state/audit.db")) }, "audit.db: no such file"},
		"garbage":     {func(h *host) { must(h.t, os.WriteFile(h.home+"/state/items.db", []byte(strings.Repeat("x", 8192)), 0)) }, "not a database"},
		"wrong key":   {func(h *host) { must(h.t, os.WriteFile(h.home+"/state/key", []byte(canary), 0)) }, "not this store's key"},
		"open key":    {func(h *host) { must(h.t, os.Chmod(h.home+"/state/key", 0o644)) }, "chmod it to 0600"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := anyHost(t)
			c.damage(h)
			h.admin("daemon").fails(1, c.says)
		})
	}
}

func TestAFullDisk(t *testing.T) {
	t.Parallel()
	h := newHost(t, multiUser)
	h.addItem("token", canary)
	h.setPolicy(effectGrant)
	state := h.home + "/state"
	h.startCommand(h.inNamespace(fmt.Sprintf("cp -a %s %[1]s.0; mount -t tmpfs -o size=2M x %[1]s; cp -a %[1]s.0/. %[1]s", state), 0, "daemon"))
	c := h.connect()
	c.exits(0, effect)

	filler := fmt.Sprintf("/proc/%d/root%s/filler", h.keeperPID(), state)
	if os.WriteFile(filler, make([]byte, 4<<20), 0o600) == nil {
		t.Fatal("control: the disk is not full")
	}
	if r := c.refused("", "use_secret", effect); !strings.Contains(r.Message, "the disk may be full") || h.effects() != 1 {
		t.Errorf("%+v, and %d effects", r, h.effects())
	}
	call[wire.Items](c, "list_items", nil)
	must(t, os.Remove(filler))
	c.exits(0, effect)
}

// One agent does its worst, all at once, and another carries on.
func TestOneAgentCannotStopAnother(t *testing.T) {
	t.Parallel()
	h := newHost(t, multiUser)
	otherUID := newUID()
	c := h.serve(effectGrant+fmt.Sprintf("pids = 40\nmemory = '64MiB'\nscratch = '8MiB'\ntimeout = '%v'", patience/10),
		fmt.Sprintf("[agent.other]\nuser = '%d'\n[grant.other]\nlevel = 'open'\nagent = 'other'\nitem = 'token'", otherUID))
	other := h.connectTo(h.command(otherUID, binary, "mcp"), nil, nil)

	// A front whose replies, and a run whose output, nobody reads.
	deaf := h.rawFront()
	deaf.send(strings.Repeat(`{"jsonrpc":"2.0","id":1,"method":"tools/list"}`+"\n", 100))
	stuck := h.command(h.agentUID, binary, "run", "--call-id", "stuck", "--item", "token", "--", "yes")
	unread, err := stuck.StdoutPipe()
	must(t, err)
	must(t, stuck.Start())
	h.awaitRunning("yes")

	background := args{"background": true}
	bomb := c.run(command("bash", "-c", "b() { b | b & }; b 2>/dev/null; exec sleep 3600").with(background))
	hog := c.run(command("tail", "/dev/zero").with(background))
	filler := c.run(shell("cat /dev/zero >/tmp/x").with(background))
	other.exits(0, shell("true"))

	if r := c.wait(bomb); r.Status != wire.Timeout {
		t.Errorf("the fork bomb: %+v", r)
	}
	if r := c.wait(hog); *r.ExitCode != 137 || !strings.Contains(r.Hint, "memory cap") {
		t.Errorf("the memory hog: %+v", r)
	}
	if r := c.wait(filler); !strings.Contains(c.output(r, "stderr"), "No space left") {
		t.Errorf("the filled scratch: %+v", r)
	}
	if r := call[wire.Run](c, "get_run", args{"callId": "stuck", "waitSeconds": 30}); r.Status != wire.Timeout {
		t.Errorf("the run that nobody reads: %+v", r)
	}
	_, _ = io.Copy(io.Discard, unread)
	if stuck.Wait() == nil {
		t.Error("run exited 0 with its output cut off")
	}
	other.exits(0, shell("true"))
}

func TestAStalledUpstream(t *testing.T) {
	t.Parallel()
	needProgram(t, "curl")
	h, hungUp := anyHost(t), make(chan struct{}, 2)
	s := h.webService(func(_ http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/stall" {
			<-r.Context().Done()
			hungUp <- struct{}{}
		}
	})
	c := h.serve(s.brokered())
	stalled := c.run(shell(curlWithToken + s.url + "/stall").with(args{"background": true, "timeoutSeconds": (patience / 10).Seconds()}))
	eventually(t, "the request arrives", func() bool { return len(s.requests()) > 0 })
	c.exits(0, shell(curlWithToken+s.url+"/well"))
	if r := c.wait(stalled); r.Status != wire.Timeout {
		t.Fatalf("got %+v", r)
	}
	<-hungUp
	if got := s.requests(); len(got) != 2 {
		t.Errorf("the service got %d requests, want one from each run", len(got))
	}
}

// Between its fork and its exec, one sandbox's first process holds whatever the
// launcher had open for the others. strace makes those moments long.
func TestSandboxesThatAreBuiltAtOnceDoNotHinderEachOther(t *testing.T) {
	t.Parallel()
	h := newHost(t, multiUser)
	// Mapping a workspace would make them take turns.
	c := h.serve(open(`workspace = "none"`))
	h.strace(h.launcherPID(), "-e", "write,execve", "-e", "inject=write:delay_enter=5ms", "-e", "inject=execve:delay_enter=200ms")
	var calls sync.WaitGroup
	for range 8 {
		calls.Go(func() {
			if _, refusal := c.try("use_secret", command("true")); refusal != nil {
				t.Error(refusal.Message)
			}
		})
		time.Sleep(60 * time.Millisecond)
	}
	calls.Wait()
}
