package integration

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"abadge-sandbox/internal/wire"
)

func TestRunCommand(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	h.addItem("second", "two")
	h.mkdir(h.workspace+"/sub", h.agentUID)
	h.serve(open(), grant("second", "open", "second"))
	if r := h.agent("run", "--item", "token", "sh", "-c", "echo $ABADGE_SECRET; exit 42"); r.code != 42 || r.stdout != "" {
		t.Errorf("%+v", r)
	}
	h.agent("run", "--item", "token", "--env", "A", "--file", "second", "--env", "B", "--", "sh", "-c", holds("$A", canary)+" && "+fileHolds("$B", "two")).ok()
	h.agent("run", "--item", "token", "--file", "second", "--", "grep", "-qx", "two", "{{mount:second}}").ok()
	h.agent("run", "--item", "token", "--timeout", "0.2", "--", "sleep", "300").fails(137, "time limit")
	h.agent("run", "--item", "absent", "--", "true").fails(125, "error: no grant lets agent \"builder\" use that item")
	h.agent("run", "--itme", "token", "--", "true").fails(125, "unknown flag")
	h.agent("run", "--item", "token").fails(125, "want a command")

	inSub := h.command(h.agentUID, binary, "run", "--json", "--stdin", "--call-id", "c1", "--purpose", "why", "--item", "token", "--", "sh", "-c", `test "${PWD##*/} $(od -An -tx1)" = "sub  00 ff"`)
	inSub.Dir, inSub.Stdin = h.workspace+"/sub", strings.NewReader("\x00\xff")
	r := decode[wire.Run](t, h.execute(inSub).ok())
	if row := h.audit("--run", r.RunID)[0]; row.Surface != "cli" || row.Purpose != "why" || row.Meta.CallID != "c1" {
		t.Errorf("row: %+v", row)
	}

	if out := h.debug("sh", "-c", "echo before $ABADGE_SECRET after").ok(); !strings.HasPrefix(out, "before ***") || !strings.HasSuffix(out, "* after\n") {
		t.Errorf("--debug shows %q", out)
	}
	if r := h.debug("sh", "-c", "echo why >&2; exit 3"); r.code != 3 || r.stderr != "why\n" {
		t.Errorf("a failure under --debug: %+v", r)
	}
	if rows := h.audit("--event", "run.debug"); len(rows) != 2 {
		t.Errorf("--debug in the audit log: %+v", rows)
	}
}

func TestAPrivateDaemon(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		// Root is the caller here, as under sudo in CI, in a directory of somebody else's.
		caller := h.ownerUID
		tools := h.dir + "/bin"
		h.mkdir(tools, caller)
		h.write(tools+"/mine", "#!/bin/sh\n"+holds("$NPM_TOKEN", canary)+` && test -z "$SOURCE" -a -f ci.toml && touch new`, caller, 0o755)
		h.ownerFile("key", "from a file\n")
		h.workFile("ci.toml", `
[item.npm]
env = "SOURCE"
[item.key]
file = "../home/key"
[item.unset]
env = "UNSET"
[grant.all]
level = "open"
profile = "default"`)
		h.env = []string{"SOURCE=" + canary, "PATH=" + tools + ":/usr/bin:/bin", "ABADGE_SANDBOX_HOME="}
		log := h.home + "/audit.jsonl"
		private := func(arguments ...string) result {
			cmd := h.command(caller, binary, append([]string{"run", "--policy", "ci.toml", "--audit", log}, arguments...)...)
			cmd.Dir = h.workspace
			return h.execute(cmd)
		}
		private("--item", "npm", "--env", "NPM_TOKEN", "--", "mine").ok()
		private("--item", "key", "--", "sh", "-c", holds("$ABADGE_SECRET", "from a file")).ok()
		private("--item", "unset", "--", "true").fails(125, "SOURCE_UNAVAILABLE")
		if out := h.admin("audit", "--file", log, "--event", "access").ok(); strings.Count(out, "\n") != 3 || !strings.Contains(out, "-- mine") {
			t.Errorf("the audit file:\n%s", out)
		}
		h.admin("audit", "verify", "--file", log).ok()
		h.assertOnNoDisk(canary)

		front := h.command(caller, binary, "mcp", "--policy", "ci.toml")
		front.Dir = h.workspace
		c := h.connectTo(front, nil, nil)
		// The file is read once, so the model gains nothing by rewriting it.
		h.workFile("ci.toml", "[item.npm]\nfile = 'ci.toml'\n[grant.g]\nlevel = 'open'\nitem = 'npm'")
		private("--item", "npm", "--", "true").fails(125, "where sandboxes would see it")
		if items := call[wire.Items](c, "list_items", nil).Items; len(items) != 3 || items[0].StorageMode != "server_managed" {
			t.Errorf("items: %+v", items)
		}
		if notes := call[wire.Grants](c, "list_grants", nil).Notes; !strings.Contains(fmt.Sprint(notes), "single-user") {
			t.Errorf("notes: %v", notes)
		}
		c.run(sleeper.with(args{"itemId": "key"}))
		family := descendants(front.Process.Pid)
		must(t, front.Process.Signal(syscall.SIGKILL))
		awaitDeath(t, family...)
		if left, _ := os.ReadDir(h.workspace); len(family) < 4 || len(left) != 1 {
			t.Errorf("processes %v, files %v", family, left)
		}
	})
}

func TestAUsersOwnDirectories(t *testing.T) {
	t.Parallel()
	if _, err := os.Stat("/run/abadge-sandbox/daemon.sock"); err == nil {
		t.Skip("clients would find the system's daemon first")
	}
	h := emptyHost(t, singleUser)
	h.env = []string{"ABADGE_SANDBOX_HOME=", "HOME=" + h.home}
	h.admin("init").ok()
	h.addItem("token", canary)
	h.ownerFile(".config/abadge-sandbox/policy.toml", fmt.Sprintf("[agent.builder]\nuser = '%d'\n%s", h.agentUID, open()))
	h.home += "/.local/state/abadge-sandbox"
	h.start()
	h.connect().exits(0, shell(holds("$ABADGE_SECRET", canary)))
}
