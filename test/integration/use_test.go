package integration

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"abadge-sandbox/internal/wire"
)

// open is a grant on the item "token" whose rate is out of the way.
func open(keys ...string) string {
	return grant("scripts", "open", "token", append(keys, `rate = "100000/s"`)...)
}

// holds is a shell test that passes only if text expands to value. It carries a
// hash, since a value in an argument would rightly show in the audit log.
func holds(text, value string) string {
	return fmt.Sprintf(`test "$(printf %%s "%s" | sha256sum)" = "%x  -"`, text, sha256.Sum256([]byte(value)))
}

func fileHolds(path, value string) string {
	return fmt.Sprintf(`test "$(sha256sum < "%s")" = "%x  -"`, path, sha256.Sum256([]byte(value)))
}

func TestMainJob(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		h.serve(open())
		for _, revision := range []string{"2025-06-18", "2026-07-28"} {
			c := h.connectTo(h.command(h.agentUID, binary, "mcp"), nil, &mcp.ClientSessionOptions{ProtocolVersion: revision})
			hello := c.session.InitializeResult()
			if hello.ProtocolVersion != revision || !strings.Contains(hello.Instructions, "list_grants") || !strings.Contains(hello.Instructions, "scripts (open") {
				t.Errorf("%s: handshake %+v", revision, hello)
			}
			items := call[wire.Items](c, "list_items", nil).Items
			c.exits(0, shell(holds("$ABADGE_SECRET", canary)).with(args{"itemId": items[0].ID}))
			c.exits(1, shell(holds("$ABADGE_SECRET", "another")))
			r := c.exits(3, shell(`echo "$ABADGE_SECRET"; echo "$ABADGE_SECRET" > leak; printf 'a\nb' >&2; exit 3`))
			if r.OutputLineCount != (wire.LineCount{Stdout: 1, Stderr: 2}) || r.Truncated {
				t.Errorf("counts: %+v", r)
			}
			c.refused(wire.PermissionDenied, "read_output", args{"runId": r.RunID})
		}
		if left, _ := os.ReadDir(h.workspace); len(left) > 0 {
			t.Errorf("the workspace has %v", left)
		}
		if status := h.status(); status.Mode != string(h.mode) {
			t.Errorf("status: %+v", status)
		}
	})
}

func TestListItemsHasExactlyTheContractsFields(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	h.addItem("older", "a")
	h.addItem("hidden", "b")
	c := h.serve(open(), grant("older", "open", "older"))
	items := call[map[string][]args](c, "list_items", nil)["items"]
	if len(items) != 2 || items[0]["label"] != "token" || items[1]["label"] != "older" || items[0]["storageMode"] != "zero_knowledge" {
		t.Fatalf("items: %v", items)
	}
	want := []string{"contentVersion", "createdAt", "cryptoVersion", "id", "label", "profileId", "storageMode", "updatedAt"}
	if got := slices.Sorted(maps.Keys(items[0])); !slices.Equal(got, want) {
		t.Errorf("fields: %v", got)
	}
}

func TestValuesArriveByteForByte(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		var everyByte []byte
		for b := range 256 {
			everyByte = append(everyByte, byte(b))
		}
		values := map[string]string{
			"pem":     "-----BEGIN PRIVATE KEY-----\nMC4CAQAwBQYDK2VwBCIEIA==\n-----END PRIVATE KEY-----\n",
			"crlf":    "user=a\r\npass=b\r\n",
			"latin1":  "p\xe4ss\n",
			"binary":  string(everyByte),
			"largest": strings.Repeat("x\n", 1<<19),
		}
		for label, value := range values {
			h.addItem("v/"+label, value)
		}
		h.addItem("v/line", "one line\r\n")
		h.admin("item", "add", "v/exact", "--field", "value=@"+h.ownerFile("exact", "one line\r\n")).ok()
		values["line"], values["exact"] = "one line", "one line\r\n"
		c := h.serve("[grant.all]\nlevel = 'open'\nagent = 'builder'\nprofile = 'v'")
		for label, value := range values {
			item := args{"itemId": "v/" + label}
			c.exits(0, shell(fileHolds("$ABADGE_SECRET", value)+` && test "$(stat -c %a "$ABADGE_SECRET" "${ABADGE_SECRET%/*}" | xargs)" = "600 700" &&
				test "$(stat -f -c %T "$ABADGE_SECRET")" = tmpfs`).with(item).with(args{"delivery": "file"}))
			if label != "binary" && label != "largest" {
				c.exits(0, shell(holds("$ABADGE_SECRET", value)).with(item))
			} else if r := c.refused(wire.ValidationError, "use_secret", shell("true").with(item)); !strings.Contains(r.Hint, "file") {
				t.Errorf("hint: %s", r.Hint)
			}
		}
		h.adminWith(strings.Repeat("x", 1<<20+1), "item", "add", "over").fails(1, "1 MiB")
	})
}

func TestExitCodesAndCounts(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	c := h.serve(open())
	c.exits(127, args{"itemId": "token", "command": "no-such-program"})
	c.exits(127, args{"itemId": "token", "command": "echo hello"})
	c.exits(126, args{"itemId": "token", "command": "/etc/passwd"})
	c.exits(128+15, shell("kill $$"))
	c.exits(0, shell(`test "$(cat)" = "from the model"`).with(args{"stdin": "from the model"}))
	c.exits(0, shell("true").with(args{"stdin": strings.Repeat("unread", 200_000)}))
	for script, want := range map[string]wire.Run{
		"true":                         {},
		"echo; echo a >/dev/stdout":    {OutputLineCount: wire.LineCount{Stdout: 2}},
		"yes | head -c 8192":           {OutputLineCount: wire.LineCount{Stdout: 4096}},
		"yes | head -c 8193 >&2":       {OutputLineCount: wire.LineCount{Stderr: 4096}, Truncated: true},
		"head -c 9000 /dev/zero; echo": {OutputLineCount: wire.LineCount{Stdout: 1}, Truncated: true},
	} {
		if got := c.exits(0, shell(script)); got.OutputLineCount != want.OutputLineCount || got.Truncated != want.Truncated {
			t.Errorf("%s: %+v", script, got)
		}
	}
	h.mkdir(h.workspace+"/sub", h.agentUID)
	for _, cwd := range []string{"sub", h.workspace + "/sub", "./sub/../sub"} {
		c.exits(0, shell(`test "$PWD" = `+h.workspace+"/sub").with(args{"cwd": cwd}))
	}
	c.exits(126, shell("true").with(args{"cwd": "absent"}))
	c.refused(wire.ValidationError, "use_secret", shell("true").with(args{"cwd": "../home"}))
}

func TestFieldsAlsoAndProfiles(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	h.addItem("ci/login", `{"username": "ann", "password": "pw"}`, "--kind", "json")
	h.addItem("ci/db-url.main", "postgres://x")
	h.addItem("ci/2fa--code!", "123456")
	c := h.serve(open(), "[grant.ci]\nlevel = 'open'\nagent = 'builder'\nprofile = 'ci'")
	login := args{"itemId": "ci/login"}
	if r := c.refused(wire.MultiFieldItem, "use_secret", shell("true").with(login)); !slices.Equal(r.Meta.Fields, []string{"password", "username"}) {
		t.Errorf("meta: %+v", r.Meta)
	}
	c.refused(wire.FieldNotFound, "use_secret", shell("true").with(login).with(args{"field": "pin"}))

	both := shell(holds("$ABADGE_SECRET", canary) + ` && test $U = ann && test "$(cat $P)" = pw`).with(args{"also": []args{
		login.with(args{"field": "username", "envVarName": "U"}),
		login.with(args{"field": "password", "envVarName": "P", "delivery": "file"}),
	}})
	if r := c.exits(0, both); r.InjectedCount != 3 {
		t.Errorf("injected %d", r.InjectedCount)
	}
	c.refused(wire.ValidationError, "use_secret", shell("true").with(args{"also": []args{{"itemId": "ci/db-url.main"}}}))

	profile := args{"command": "sh", "args": []string{"-c", `test "$DB_URL_MAIN $_2FA_CODE $LOGIN$ABADGE_SECRET" = "postgres://x 123456 "`}}
	for _, id := range []string{"ci", call[wire.Items](c, "list_items", nil).Items[1].ProfileID} {
		if r := c.exits(0, profile.with(args{"profileId": id})); r.InjectedCount != 2 {
			t.Errorf("injected %d", r.InjectedCount)
		}
	}
	c.refused(wire.PermissionDenied, "use_secret", profile.with(args{"profileId": "other"}))
	for _, clash := range []string{"ci/DB_URL_MAIN", "ci/ld-preload"} {
		h.addItem(clash, "x")
		c.refused(wire.ValidationError, "use_secret", profile.with(args{"profileId": "ci"}))
		h.admin("item", "rm", clash).ok()
	}
	for _, name := range []string{"PATH", "LD_PRELOAD", "BASH_ENV", "NODE_OPTIONS", "HTTPS_PROXY", "SSL_CERT_FILE", "lower", "1X", "A=B"} {
		c.refused(wire.ValidationError, "use_secret", shell("true").with(args{"envVarName": name}))
	}
}

func TestUngrantedAndAbsentLookAlike(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	h.addItem("private", "x")
	privateID := decode[[]wire.Item](t, h.admin("item", "list", "--json").ok())[0].ID
	c := h.serve(open(), grant("later", "open", "not-yet"))
	first := c.refused(wire.PermissionDenied, "use_secret", shell("true").with(args{"itemId": "private"}))
	for _, ref := range []string{"private", privateID, "absent", "00000000-0000-4000-8000-000000000000"} {
		for tool, a := range map[string]args{"use_secret": shell("true"), "mount_secret": {}} {
			if r := c.refused(wire.PermissionDenied, tool, a.with(args{"itemId": ref})); r.Message != first.Message || r.Hint != first.Hint {
				t.Errorf("%s %s: %+v", tool, ref, r)
			}
		}
		entries := call[wire.Entries](c, "get_audit", args{"itemId": ref}).Entries
		if len(entries) == 0 || *entries[0].ItemID != ref || entries[0].Result != "denied" {
			t.Errorf("%s: the audit shows %+v", ref, entries)
		}
	}
	c.refused(wire.ItemNotFound, "use_secret", shell("true").with(args{"itemId": "not-yet"}))
	id := call[wire.Items](c, "list_items", nil).Items[0].ID
	h.admin("item", "rm", "token").ok()
	c.refused(wire.ItemNotFound, "use_secret", shell("true").with(args{"itemId": id}))
}
