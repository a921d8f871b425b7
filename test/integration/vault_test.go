package integration

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"abadge-sandbox/internal/source/vaulttest"
	"abadge-sandbox/internal/wire"
)

const vaultItem = "[item.npm]\nvault = { mount = \"secret\", path = \"ci/npm\" }\n"

// readsNumber exits with the number at the end of the item's value.
var readsNumber = shell(`exit ${ABADGE_SECRET##*-}`).with(args{"itemId": "npm"})

// startVault returns a Vault whose policy "ci" reads ci/npm, with the number 1.
func startVault(t *testing.T) *vaulttest.Server {
	v := vaulttest.Start(t)
	v.Allow("ci", "ci/*")
	putNumber(v, 1)
	return v
}

func putNumber(v *vaulttest.Server, n int) {
	v.Put("ci/npm", fmt.Sprintf(`{"value":"%s-%d"}`, canary, n))
}

// vaultTable writes a [vault] table that logs in as login says.
func (h *host) vaultTable(v *vaulttest.Server, login string) string {
	ca, err := os.ReadFile(v.CAFile)
	must(h.t, err)
	return fmt.Sprintf("[vault]\naddress = %q\nca_file = %q\n%s\n", v.Address, h.ownerFile("vault-ca.pem", string(ca)), login)
}

func (h *host) vaultByToken(v *vaulttest.Server) string {
	h.ownerFile("vault-token", v.Token("ci", "1h")+"\n")
	return h.vaultTable(v, `token_file = "vault-token"`)
}

func (c *client) npmVersion() (version int) {
	c.t.Helper()
	items := call[wire.Items](c, "list_items", nil).Items
	if len(items) == 0 {
		return -1
	} else if len(items) != 1 || items[0].Label != "npm" || items[0].StorageMode != "server_managed" {
		c.t.Fatalf("listed %+v", items)
	}
	return items[0].ContentVersion
}

func (h *host) warns(text string) bool {
	return slices.ContainsFunc(h.status().Warnings, func(w string) bool { return strings.Contains(w, text) })
}

func TestVaultChangesReachTwoDaemons(t *testing.T) {
	t.Parallel()
	v := startVault(t)
	var fleet []*client
	for _, h := range []*host{anyHost(t), newHost(t, singleUser)} {
		// Nothing of the environment may count.
		h.env = []string{"VAULT_TOKEN=root", "VAULT_ADDR=https://127.0.0.1:1", "VAULT_CACERT=/absent", "VAULT_NAMESPACE=other"}
		fleet = append(fleet, h.serve(h.vaultByToken(v), vaultItem, grant("npm", "open", "npm")))
	}
	see := func(n int) {
		t.Helper()
		for _, c := range fleet {
			c.exits(n, readsNumber)
			eventually(t, "list_items shows the version", func() bool { return c.npmVersion() == n })
		}
	}
	refused := func(code wire.Code) {
		t.Helper()
		for _, c := range fleet {
			c.refused(code, "use_secret", readsNumber)
			c.refused(code, "mount_secret", args{"itemId": "npm"})
		}
	}
	see(1)
	putNumber(v, 2)
	see(2)
	v.Allow("ci", "other/*")
	refused(wire.PermissionDenied)
	v.Allow("ci", "ci/*")
	see(2)
	v.Do("DELETE", "secret/data/ci/npm", "")
	refused(wire.ItemNotFound)
	eventually(t, "the item is no longer listed", func() bool { return fleet[0].npmVersion() == -1 })

	v.Put("ci/npm", `{"user":"7","password":"`+canary+`-4"}`)
	fleet[0].refused(wire.MultiFieldItem, "use_secret", readsNumber)
	fleet[0].exits(11, shell(`exit $((U + ${ABADGE_SECRET##*-}))`).with(args{
		"itemId": "npm", "field": "password", "also": []args{{"itemId": "npm", "field": "user", "envVarName": "U"}},
	}))
}

func TestVaultOutage(t *testing.T) {
	t.Parallel()
	v, h := startVault(t), anyHost(t)
	table := h.vaultByToken(v)
	policy := table + vaultItem + grant("npm", "open", "npm", `rate = "600/m"`)
	c := h.serve(policy)
	stale := 0
	servesStale := func(times int, call args) {
		t.Helper()
		for range times {
			c.exits(1, call)
		}
		c.refused(wire.SourceUnavailable, "use_secret", call)
		if stale += times; len(h.audit("--event", "item.stale")) != stale {
			t.Fatalf("want %d stale uses on record, got %+v", stale, h.audit("--event", "item.stale"))
		}
	}
	// sealed seals Vault after a good reading, and undoes that after during.
	sealed := func(during func()) {
		t.Helper()
		h.setPolicy(policy)
		c.exits(1, readsNumber)
		v.Seal()
		during()
		v.Unseal()
	}

	sealed(func() {
		h.setPolicy(policy + grant("unrelated", "open", "token"))
		h.setPolicy(policy + "# a comment")
		if c.npmVersion() != 1 {
			t.Error("list_items lost the version")
		}
		// A call that names the item twice is one use.
		servesStale(3, readsNumber.with(args{"also": []args{{"itemId": "npm", "envVarName": "AGAIN"}}}))
		if !h.warns("sealed") {
			t.Errorf("status says %q", h.status().Warnings)
		}
	})
	for _, changed := range []string{
		policy + "timeout = \"1m\"\n",
		strings.Replace(policy, `"ci/npm"`, `"ci/npm/"`, 1),
		strings.Replace(policy, "[vault]\n", "[vault]\nnamespace = \"root\"\n", 1),
	} {
		sealed(func() {
			h.setPolicy(changed)
			servesStale(0, readsNumber)
		})
	}
	sealed(func() {
		h.admin("lock").ok()
		h.admin("unlock").ok()
		servesStale(0, readsNumber)
	})
	sealed(func() {
		h.stop()
		h.start()
		servesStale(0, readsNumber)
	})

	c.exits(1, readsNumber)
	if h.warns("vault") {
		t.Errorf("status still says %q", h.status().Warnings)
	}
	v.Freeze()
	if c.npmVersion() != 1 {
		t.Error("list_items lost the version")
	}
	v.Kill()
	servesStale(3, readsNumber)
	if h.unconfined("grep", "-rqs", canary+"-1", h.dir).code == 0 || h.execute(h.command(h.ownerUID, "grep", "-rqs", canary+"-1", h.dir)).code == 0 {
		t.Error("the value is on disk")
	}
}

func TestVaultLogins(t *testing.T) {
	t.Parallel()
	v, h := startVault(t), anyHost(t)
	rest := vaultItem + grant("npm", "open", "npm")
	roleID, secretID := v.AppRole("approle", "ci", 1)
	file, jwt := h.ownerFile("secret-id", secretID+"\r\n"), v.JWT("jwt", "ci")
	c := h.serve(h.vaultTable(v, fmt.Sprintf("approle = { role_id = %q, secret_id_file = %q }", roleID, file)), rest)
	c.exits(1, readsNumber)
	c.exits(1, readsNumber)
	must(t, os.Remove(file))
	c.refused(wire.SourceUnavailable, "use_secret", readsNumber)

	h.setPolicy(h.vaultTable(v, fmt.Sprintf(`jwt = { role = "job", file = %q }`, h.ownerFile("jwt", jwt))) + rest)
	c.exits(1, readsNumber)
	h.setPolicy(h.vaultTable(v, `jwt = { role = "absent", file = "jwt" }`) + rest)
	c.refused(wire.SourceUnavailable, "use_secret", readsNumber)
	if !h.warns("log-in to Vault was refused") {
		t.Errorf("status says %q", h.status().Warnings)
	}
	h.setPolicy(fmt.Sprintf("[vault]\naddress = %q\njwt = { role = \"job\", file = \"jwt\" }\n", v.Address) + rest)
	if refusal := c.refused(wire.SourceUnavailable, "use_secret", readsNumber); !strings.Contains(refusal.Message, "not trusted") {
		t.Errorf("without ca_file: %s", refusal.Message)
	}
	if log := h.log.String(); strings.Contains(log, jwt) || strings.Contains(log, secretID) {
		t.Error("the daemon logged a credential")
	}

	// A CI job: a private daemon, and the token in a variable that the command never sees.
	job := emptyHost(t, singleUser)
	job.env = []string{"ID_TOKEN=" + jwt}
	policy := job.ownerFile("job.toml", job.vaultTable(v, `jwt = { role = "job", env = "ID_TOKEN" }`)+rest)
	job.agent("run", "--policy", policy, "--item", "npm", "--", "sh", "-c", `test -z "$ID_TOKEN" && exit $((40 + ${ABADGE_SECRET##*-}))`).fails(41, "")
}

func TestVaultAndPluginPolicyMistakes(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	h.addItem("token", canary)
	const vault, tools = "[vault]\naddress = \"https://vault.internal\"\n", "[plugin.p]\nagent = \"builder\"\ntools = [\"*\"]\n"
	const byToken, remote, local = vault + "token_file = \"t\"\n", tools + "url = \"https://mcp.example.com\"\n", tools + "command = [\"x\"]\ngrant = \"g\"\n"
	brokered := func(keys ...string) string {
		return grant("g", "brokered", "token", append(keys, `http = ["https://api.example.com/**"]`)...)
	}
	for policy, want := range map[string]string{
		vaultItem:                           "item.npm.vault: needs a [vault] table",
		byToken + vaultItem + `env = "X"`:   "want one of env, file and vault",
		byToken + "[item.a]\nvault = {}":    "needs mount and path",
		vault:                               "exactly one of token_file, approle and jwt",
		vault + `token = "` + canary + `"`:  "unknown key",
		vault + `jwt = { rol = "r" }`:       `did you mean "role"`,
		remote:                              "url needs item",
		local:                               "one of the agent's grants",
		local + brokered():                  "brokered grant with output",
		local + grant("g", "open", "token"): "brokered grant with output",

		vault + fmt.Sprintf("token_file = %q", h.workspace+"/t"):                                        "vault.token_file",
		vault + "jwt = { role = \"r\", env = \"J\" }\n" + grant("g", "open", "token", `pass_env=["J"]`): "holds the credential for Vault",
		strings.Replace(remote, "plugin.p", "plugin.a__b", 1) + `item = "token"`:                        `no "__"`,
		strings.Replace(remote, `tools = ["*"]`, `item = "token"`, 1):                                   "tools is required",
	} {
		h.setPolicy(policy)
		h.admin("policy", "check").fails(1, want)
	}
	for policy, want := range map[string]string{
		strings.Replace(byToken, "https://vault.internal", "http://127.0.0.1:8200", 1): "prefer https",

		remote + `item = "absent"`:        "there is no such item",
		local + brokered("output = true"): "the agent can use this grant itself",
	} {
		h.setPolicy(policy)
		h.admin("policy", "check").fails(0, want)
	}
	h.setPolicy(byToken)
	must(t, os.MkdirAll(h.home+"/policy.d", 0o755))
	h.ownerFile("policy.d/more.toml", "[vault]\nnamespace = \"n\"\n")
	h.admin("policy", "check").fails(1, "vault is already defined")
}
