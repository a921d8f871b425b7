package integration

import (
	"bufio"
	"database/sql"
	"maps"
	"slices"
	"strings"
	"testing"
	"unicode"

	_ "github.com/mattn/go-sqlite3"

	"abadge-sandbox/internal/wire"
)

// tamper runs SQL on one of the state's databases.
func (h *host) tamper(file, statements string) {
	h.t.Helper()
	db, err := sql.Open("sqlite3", h.home+"/state/"+file+"?_busy_timeout=10000")
	must(h.t, err)
	defer db.Close()
	_, err = db.Exec(statements)
	must(h.t, err)
}

func TestGetAudit(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	c := h.serve(open())
	c.exits(3, shell("exit 3").with(args{"purpose": "a test", "delivery": "file"}))
	c.refused(wire.PermissionDenied, "use_secret", shell("true").with(args{"itemId": "other"}))
	entries := call[map[string][]args](c, "get_audit", nil)["entries"]
	want := strings.Fields("agentId deliveryMode eventType field id ipAddress itemId meta occurredAt organizationId profileId purpose result surface userId")
	if len(entries) != 3 || !slices.Equal(slices.Sorted(maps.Keys(entries[0])), want) || entries[0]["result"] != "denied" {
		t.Fatalf("entries: %v", entries)
	}
	for key, value := range (args{
		"eventType": "access.mount_file", "deliveryMode": "mount_file", "result": "allowed", "field": "value", "purpose": "a test",
		"agentId": "builder", "surface": "mcp", "organizationId": "local", "userId": nil, "ipAddress": nil,
	}) {
		if entries[2][key] != value {
			t.Errorf("%s is %v", key, entries[2][key])
		}
	}
	if ended := call[wire.Entries](c, "get_audit", args{"itemId": "token", "limit": 1}).Entries; len(ended) != 1 || *ended[0].Meta.ExitCode != 3 {
		t.Errorf("filtered: %+v", ended)
	}
}

func TestTheOperatorsViewIsWholeAndHarmless(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	c := h.serve(open())
	follow := h.command(h.ownerUID, binary, "audit", "--follow", "--agent", "builder")
	out, err := follow.StdoutPipe()
	must(t, err)
	must(t, follow.Start())
	defer func() {
		_ = follow.Process.Kill()
		_ = follow.Wait()
	}()

	const hostile = "\x1b[2J\u009b31m\u202e\r\n9 forged row\a"
	c.exits(0, command("true", hostile, strings.Repeat("x", 100_000), "last").with(args{"purpose": hostile}))
	followed, err := bufio.NewReader(out).ReadString('\n')
	must(t, err)
	if !strings.Contains(followed, `-- true "\x1b[2J`) || !strings.HasSuffix(followed, "more bytes]\" last\n") {
		t.Errorf("followed: %.300s", followed)
	}
	h.admin("item", "rm", "token").ok()
	stored := h.admin("audit", "--json").ok()
	for _, text := range []string{h.admin("audit").ok(), stored, h.log.String()} {
		if strings.ContainsFunc(text, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) || strings.Contains(text, "\n9 forged") {
			t.Errorf("control characters in %.200q", text)
		}
	}
	if rows := h.audit("--event", "access"); rows[0].Purpose != hostile || rows[0].Meta.Argv[1] != hostile {
		t.Errorf("the row lost something: %q", rows[0].Purpose)
	}
	// Administrative rows are shipped too, also those from before the daemon started.
	for line := range strings.Lines(stored) {
		eventually(t, "the daemon's log has "+line[:20], func() bool { return strings.Count(h.log.String(), line) == 1 })
	}
}

func TestVerifyFindsTampering(t *testing.T) {
	for change, finding := range map[string]string{
		`UPDATE log SET line = replace(line, 'allowed', 'denied') WHERE id = 3`:               "row 3 was edited",
		`DELETE FROM log WHERE id = 3`:                                                        "row 4 follows row 2",
		`DELETE FROM log WHERE id < 3`:                                                        "starts at row 3",
		`UPDATE log SET id = -id WHERE id IN (2, 3); UPDATE log SET id = 5 + id WHERE id < 0`: "row 3 follows row 1",
		`DELETE FROM log WHERE id > 3`:                                                        "its tail was cut",
		`DELETE FROM log`:                                                                     "its tail was cut",
	} {
		t.Run(finding, func(t *testing.T) {
			t.Parallel()
			h := anyHost(t)
			for _, label := range []string{"a", "b", "c", "d"} {
				h.addItem(label, "x")
			}
			_, head, _ := strings.Cut(strings.TrimSpace(h.admin("audit", "verify").ok()), "head ")
			h.admin("audit", "verify", "--head", head).ok()
			h.tamper("audit.db", change)
			h.admin("audit", "verify", "--head", head).fails(1, finding)
		})
	}
}

func TestAFloodOfDenialsIsCounted(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	c := h.serve(open())
	for range 1000 {
		c.refused(wire.PermissionDenied, "use_secret", shell(strings.Repeat("x", 10_000)).with(args{"itemId": "absent"}))
	}
	c.exits(0, shell("true"))
	h.stop()
	written, summary := h.audit("--event", "access", "--result", "denied"), h.audit("--event", "audit.suppressed")
	if len(written) > 400 || len(summary) == 0 || len(h.admin("audit", "--json").ok()) > 1<<20 {
		t.Errorf("%d rows, and the summary %+v", len(written), summary)
	}
}

func TestNothingRunsWithoutItsRow(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	c := h.serve(effectGrant + "max_uses = 1")
	once := effect.with(args{"callId": "once"})
	h.tamper("audit.db", `CREATE TRIGGER broken BEFORE INSERT ON log BEGIN SELECT RAISE(FAIL, 'no'); END`)
	if r := c.refused("", "use_secret", once); !strings.Contains(r.Message, "audit log cannot be written") || h.effects() != 0 {
		t.Errorf("%+v, and %d effects", r, h.effects())
	}
	c.refused("", "mount_secret", args{"itemId": "token"})
	h.admin("item", "rm", "token").fails(1, "nothing was changed")
	h.tamper("audit.db", `DROP TRIGGER broken`)
	if c.exits(0, once); h.effects() != 1 {
		t.Errorf("%d effects", h.effects())
	}
}
