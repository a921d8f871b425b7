package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"abadge-sandbox/internal/wire"
)

func TestFromTokenToAgentInFourCommands(t *testing.T) {
	t.Parallel()
	needProgram(t, "curl")
	for _, m := range []mode{multiUser, singleUser} {
		t.Run(string(m), func(t *testing.T) {
			h := emptyHost(t, m)
			s := h.webService(wantsCanary(says("welcome")))
			// So that the daemon takes the local server for the real one.
			h.env = []string{s.proxy(h), "SSL_CERT_FILE=" + s.caFile}
			h.admin("init").ok()
			h.addItem("token", canary)
			h.admin("grant", "add", "github-read", "--agent", "builder", "--item", "token", "--user", fmt.Sprint(h.agentUID), "--workspace", h.workspace).ok()
			h.start()
			h.connect().prints("welcome", `curl -H "Authorization: Bearer $GH_TOKEN" https://api.github.com/user`)
		})
	}
}

func TestGrantCommands(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		c := h.serve(grant("inline", "open", "other"))
		add := func(more ...string) result {
			return h.admin(append([]string{"grant", "add", "--agent", "builder", "--item", "token"}, more...)...)
		}
		const url = "--set=url=https://api.test"
		add("nonesuch").fails(1, "no such preset")
		add("bearer").fails(1, "url is missing")
		add("bearer", url, "--set", "colour=red").fails(1, "the parameters of bearer are")
		add("bearer", "--set", "url=https://api.test/\"]\nlevel = \""+canary).fails(1, "url is not valid")
		add("bearer", url, "--name", "../escape").fails(1, "want a name")
		add("bearer", url, "--name", "inline").fails(1, "already")
		add("bearer", url, "--expires", "soon").fails(1, "expires")
		add("bearer", url, "--workspace", "/srv/elsewhere").fails(1, "another user or workspace")
		if printed := add("bearer", url, "--dry-run").ok(); !strings.Contains(printed, "[grant.builder-bearer]") {
			t.Errorf("printed %s", printed)
		}
		if left, _ := filepath.Glob(h.home + "/policy.d/*"); len(left) > 0 {
			t.Fatalf("refusals and a dry run left %q", left)
		}
		c.refused(wire.PermissionDenied, "use_secret", shell("true"))

		add("bearer", url).ok()
		add("bearer", url).fails(1, "already")
		add("bearer", url, "--name", "typo", "--item", "tokn").fails(0, "no such item")
		running := c.run(shell("sleep 600").with(args{"background": true}))
		h.admin("grant", "rm", "inline").fails(1, "policy.toml")
		h.admin("grant", "rm", "nonesuch").fails(1, "no such grant")
		h.admin("grant", "rm", "builder-bearer").ok()
		if got := c.wait(running); got.Status != wire.Revoked {
			t.Errorf("got %+v", got)
		}

		h.setPolicy("not valid")
		h.admin("grant", "rm", "typo").ok()
		if left, _ := os.ReadDir(h.home + "/policy.d"); len(left) > 0 {
			t.Errorf("left %v", left)
		}
		if listed := h.admin("grant", "presets").ok(); !strings.Contains(listed, "kubernetes-read") || !strings.Contains(listed, "--set repo=") {
			t.Errorf("listed %s", listed)
		}
	})
}
