package integration

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"abadge-sandbox/internal/account"
	"abadge-sandbox/internal/wire"
)

// The directories in testdata/state-v1 were written at format version 1, and are
// never changed. Every release must open them whole. Their keys and values are
// made up, and their run ids are dated far ahead so that retention spares them.
func TestStateOfFormatVersion1(t *testing.T) {
	for _, kind := range []string{"keyfile", "passphrase"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			h := anyHost(t)
			state := h.home + "/state/"
			info, err := os.Stat(state)
			must(t, err)
			old, _ := filepath.Glob(state + "*")
			fixture, _ := filepath.Glob("testdata/state-v1/" + kind + "/*")
			for _, path := range old {
				must(t, os.Remove(path))
			}
			for _, path := range fixture {
				data, err := os.ReadFile(path)
				must(t, err)
				h.write(state+filepath.Base(path), string(data), account.Owner(info).UID, 0o600)
			}
			h.setPolicy(grant("token", "open", "token", "max_uses = 3") + grant("gone", "open", "gone") + grant("db", "open", "ops/db"))
			if verified := h.admin("audit", "verify").ok(); !strings.Contains(verified, " 11 rows") {
				t.Errorf("the log: %s", verified)
			}
			removed := h.audit("--event", "item.remove")[0].ItemID
			h.start()
			h.adminWith("fixture passphrase", "unlock").ok()
			c := h.connect()

			c.exits(0, shell(holds("$ABADGE_SECRET", "second version")))
			c.exits(0, shell(fileHolds("$ABADGE_SECRET", "p\x00\xff\r\n")).with(args{"itemId": "ops/db", "field": "password", "delivery": "file"}))
			c.refused(wire.ItemNotFound, "use_secret", shell("true").with(args{"itemId": removed}))
			if kind == "keyfile" && !strings.Contains(h.admin("item", "list", "--json").ok(), `"a tag"`) {
				t.Error("the tag is lost")
			}

			// Two uses were spent: one call that ended, and one that a kill cut off.
			c.refused(wire.PermissionExpired, "use_secret", shell("true"))
			c.exits(7, shell("exit 7").with(args{"callId": "ended"}))
			if r := call[wire.Run](c, "get_run", args{"callId": "cut-off"}); r.Status != wire.Unknown {
				t.Errorf("the call that was cut off: %+v", r)
			}
			h.admin("audit", "verify").ok()
		})
	}
}
