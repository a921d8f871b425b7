package integration

import (
	"context"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"abadge-sandbox/internal/plugin/plugintest"
	"abadge-sandbox/internal/wire"
)

// A remote is an MCP server over HTTPS. Its tool "whoami" echoes the credential.
type remote struct {
	*plugintest.Server
	web *httptest.Server
}

func newRemote(t testing.TB, version string) remote {
	s := plugintest.NewServer(version)
	s.Tool("whoami", "", func(_ context.Context, req *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		return plugintest.Text(req.Extra.Header.Get("Authorization")), nil
	})
	return remote{s, s.Listen(t, true)}
}

// table writes a plugin for the agent "builder". Unless keys say otherwise, it
// has the item "token" and every tool.
func (r remote) table(h *host, name string, keys ...string) string {
	ca := h.ownerFile("plugin-ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: r.web.Certificate().Raw})))
	for _, usual := range []string{`item = "token"`, `tools = ["*"]`} {
		if !slices.ContainsFunc(keys, func(key string) bool { return key[:4] == usual[:4] }) {
			keys = append(keys, usual)
		}
	}
	return fmt.Sprintf("[plugin.%s]\nagent = \"builder\"\nurl = %q\nca_file = %q\n%s\n", name, r.web.URL, ca, strings.Join(keys, "\n"))
}

// sent returns the one credential of all requests since the last look, or "" if none came.
func (r remote) sent(t *testing.T) (credential string) {
	t.Helper()
	for i, request := range r.Requests() {
		got := request.Header.Get("Authorization")
		if got == "" || i > 0 && got != credential {
			t.Fatalf("%s came with no credential, or another", request.Method)
		}
		credential = got
	}
	return credential
}

// pluginTools lists the tools as a client does, and returns the plugins'.
func (c *client) pluginTools() (names []string) {
	c.t.Helper()
	list, err := c.session.ListTools(c.t.Context(), nil)
	must(c.t, err)
	for _, tool := range list.Tools {
		if strings.Contains(tool.Name, "__") {
			names = append(names, tool.Name)
		}
	}
	return names
}

// awaitTool lists until a tool is there: a listing does not wait long for a plugin.
func (c *client) awaitTool(name string) {
	c.t.Helper()
	eventually(c.t, name+" is listed", func() bool { return slices.Contains(c.pluginTools(), name) })
}

// plugin returns the text of a call that must succeed.
func (c *client) plugin(tool string, arguments args) string {
	c.t.Helper()
	r, err := c.session.CallTool(c.t.Context(), &mcp.CallToolParams{Name: tool, Arguments: arguments})
	must(c.t, err)
	text := r.Content[0].(*mcp.TextContent).Text
	if r.IsError || strings.Contains(text, canary) {
		c.t.Fatalf("%s returned %s", tool, text)
	}
	return text
}

// lost starts a call that must end as OUTCOME_UNKNOWN, and returns what waits for that.
func (c *client) lost(tool string) (wait func()) {
	done := make(chan *wire.Error, 1)
	go func() {
		_, refusal := c.try(tool, args{})
		done <- refusal
	}()
	return func() {
		c.t.Helper()
		if refusal := <-done; refusal == nil || refusal.Code != wire.OutcomeUnknown || !strings.Contains(refusal.Hint, "check its effect") {
			c.t.Fatalf("%s: want an unknown outcome, got %+v", tool, refusal)
		}
	}
}

func (c *client) pluginEntry(name string) wire.Plugin {
	c.t.Helper()
	plugins := call[wire.Grants](c, "list_grants", nil).Plugins
	return plugins[slices.IndexFunc(plugins, func(p wire.Plugin) bool { return p.Name == name })]
}

func wantEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func TestPluginOverHTTP(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		old, recent := newRemote(t, plugintest.Handshake), newRemote(t, plugintest.Stateless)
		recent.Tool("use_secret", "", nil)
		recent.Tool("large", `{"type":"object","title":"`+strings.Repeat("x", 16<<10)+`"}`, nil)
		c := h.serve(old.table(h, "old", `tools = ["echo", "who*"]`, `rate = "2/h"`), recent.table(h, "new"))
		c.awaitTool("old__echo")
		c.awaitTool("new__echo")
		wantEqual(t, "tools", fmt.Sprint(c.pluginTools()), "[new__echo new__use_secret new__wait new__whoami old__echo old__whoami]")
		for name, r := range map[string]remote{"old": old, "new": recent} {
			wantEqual(t, "echo", c.plugin(name+"__echo", args{"id": int64(1<<62 + 1)}), `{"id":4611686018427387905}`)
			wantEqual(t, "whoami", c.plugin(name+"__whoami", nil), "Bearer "+strings.Repeat("*", len(canary)))
			wantEqual(t, "credential", r.sent(t), "Bearer "+canary)
		}
		c.refused(wire.RateLimited, "old__echo", nil)
		c.refused(wire.PermissionDenied, "old__wait", nil)
		c.refused(wire.PermissionDenied, "absent__echo", nil)
		c.refused(wire.PermissionDenied, "use_secret", shell("true")) // a plugin is no grant of its item
		wantEqual(t, "calls", [3]int{old.Calls("echo"), old.Calls("wait"), recent.Calls("use_secret")}, [3]int{1, 0, 0})

		wantEqual(t, "list_grants", fmt.Sprint(c.pluginEntry("new").Omitted), "[{new__large its schema is larger than the limit of 16 KiB}]")
		wantEqual(t, "status", h.warns("new__large cannot be used"), true)
		var record []string
		for _, row := range h.audit() {
			if row.Meta.Plugin == "old" {
				record = append(record, fmt.Sprint(row.Event, " ", row.Result, row.Meta.Argv, row.Meta.Status))
			}
		}
		wantEqual(t, "audit", strings.Join(record, "\n"), `plugin.open allowed[]
access.plugin allowed[old__echo {"id":4611686018427387905}]
run.end allowed[]exited
access.plugin allowed[old__whoami {}]
run.end allowed[]exited
access.plugin denied[old__echo {}]
access.plugin denied[old__wait {}]`)
	})
}

func TestPluginChangesHoldAtTheNextCall(t *testing.T) {
	t.Parallel()
	h, r, elsewhere := anyHost(t), newRemote(t, plugintest.Handshake), newRemote(t, plugintest.Handshake)
	h.addItem("second", "second-account")
	table := r.table(h, "p")
	c := h.serve(table)
	// This client never lists, so that every request that arrives is a call's.
	sends := func(r remote, token string) {
		t.Helper()
		c.plugin("p__echo", nil)
		wantEqual(t, "credential", r.sent(t), "Bearer "+token)
	}
	refuses := func(code wire.Code) {
		t.Helper()
		c.refused(code, "p__echo", nil)
		wantEqual(t, "credential", r.sent(t), "")
	}
	c.awaitPlugin("p")
	sends(r, canary)
	h.adminWith("rotated-value", "item", "update", "token").ok()
	sends(r, "rotated-value")

	otherAgent := fmt.Sprintf("[agent.other]\nuser = \"%d\"\n", newUID())
	for _, withdrawn := range []string{
		table + "enabled = false", "", r.table(h, "p", `tools = ["whoami"]`),
		otherAgent + strings.Replace(table, `"builder"`, `"other"`, 1),
	} {
		if h.mode == singleUser && strings.HasPrefix(withdrawn, otherAgent) {
			continue
		}
		h.setPolicy(withdrawn)
		refuses(wire.PermissionDenied)
		h.setPolicy(table)
		sends(r, "rotated-value")
	}
	h.setPolicy(r.table(h, "p", `item = "second"`))
	sends(r, "second-account")
	h.setPolicy(elsewhere.table(h, "p"))
	sends(elsewhere, "rotated-value")
	h.setPolicy(table + `field = "absent"`)
	refuses(wire.FieldNotFound)
	h.setPolicy(table + "nonsense")
	refuses(wire.PolicyInvalid)

	// What is withdrawn also ends a call in progress.
	for code, withdraw := range map[wire.Code]func(){
		wire.PermissionDenied: func() { h.setPolicy(table + "enabled = false") },
		wire.StoreLocked:      func() { h.admin("lock").ok() },
		wire.ItemNotFound:     func() { h.admin("item", "rm", "token").ok() },
	} {
		h.setPolicy(table)
		ended := c.lost("p__wait")
		<-r.Waiting
		withdraw()
		ended()
		c.refused(code, "p__echo", nil)
		if entry := c.pluginEntry("p"); entry.Usable || entry.Reason == "" || !h.warns(entry.Reason) {
			t.Errorf("after %s: %+v, %q", code, entry, h.status().Warnings)
		}
		if h.admin("unlock").ok(); code == wire.ItemNotFound {
			h.addItem("token", canary)
		}
	}
	wantEqual(t, "calls", r.Calls("wait"), 3)
	wantEqual(t, "the first change on record", strings.HasSuffix(h.audit("--event", "policy.change")[0].Detail, "; changed plugin p"), true)
}

func TestPluginGoesByTheNetworkTable(t *testing.T) {
	t.Parallel()
	h, r := anyHost(t), newRemote(t, plugintest.Stateless)
	table := r.table(h, "p")
	c := h.serve(strings.Replace(table, "127.0.0.1", "localhost", 1))
	refusal := c.refused(wire.SourceUnavailable, "p__echo", nil)
	wantEqual(t, refusal.Message, strings.Contains(refusal.Message, "needs an entry in [network] hosts"), true)

	named := strings.NewReplacer("127.0.0.1", "example.com", "ca_file", "# ca_file").Replace(table) +
		"[network]\nhosts = { \"example.com\" = \"127.0.0.1\" }\n"
	h.setPolicy(named)
	refusal = c.refused(wire.SourceUnavailable, "p__echo", nil)
	wantEqual(t, refusal.Message, strings.Contains(refusal.Message, "not trusted"), true)
	wantEqual(t, "credential", r.sent(t), "")
	h.setPolicy(named + `ca_files = ["plugin-ca.pem"]`)
	c.plugin("p__echo", nil)
}

func (c *client) awaitPlugin(name string) {
	c.t.Helper()
	eventually(c.t, name+" is usable", func() bool { return c.pluginEntry(name).Usable })
}

func TestPluginCallIsNotRepeatedAfterARestart(t *testing.T) {
	t.Parallel()
	h, r := anyHost(t), newRemote(t, plugintest.Handshake)
	c := h.serve(r.table(h, "p"), r.table(h, "hasty", `timeout = "4s"`))
	ended := c.lost("p__wait")
	<-r.Waiting
	h.kill()
	ended()
	h.start()
	c.plugin("p__echo", nil)
	ends := h.audit("--event", "run.end")
	wantEqual(t, "outcomes", fmt.Sprint(len(ends), ends[0].Meta.Status), "2unknown")

	r.Intercept(func(w http.ResponseWriter, request plugintest.Request, serve func(http.ResponseWriter)) {
		if request.Tool == "echo" {
			serve(httptest.NewRecorder())
			panic(http.ErrAbortHandler)
		}
		serve(w)
	})
	c.lost("p__echo")()
	c.awaitPlugin("hasty")
	c.lost("hasty__wait")()
	wantEqual(t, "calls", [2]int{r.Calls("wait"), r.Calls("echo")}, [2]int{2, 2})
}

func TestPluginSchemaChange(t *testing.T) {
	t.Parallel()
	for _, version := range []string{plugintest.Handshake, plugintest.Stateless} {
		t.Run(version, func(t *testing.T) {
			t.Parallel()
			h, r := anyHost(t), newRemote(t, version)
			other := h.serve(r.table(h, "p"))
			told := make(chan struct{}, 16)
			c := h.connectTo(h.command(h.agentUID, binary, "mcp"),
				&mcp.ClientOptions{ToolListChangedHandler: func(context.Context, *mcp.ToolListChangedRequest) { told <- struct{}{} }},
				&mcp.ClientSessionOptions{ProtocolVersion: version})
			isTold := func() {
				t.Helper()
				select {
				case <-told:
				case <-time.After(patience):
					t.Fatal("the client was not told to list again")
				}
			}
			c.awaitTool("p__echo")
			other.plugin("p__echo", nil)

			r.Tool("echo", `{"type":"object","required":["amount"]}`, nil)
			c.refused(wire.SchemaChanged, "p__echo", nil)
			isTold()
			c.refused(wire.SchemaChanged, "p__echo", nil)
			c.plugin("p__whoami", nil)
			c.pluginTools()
			c.plugin("p__echo", args{"amount": 1})
			// One front's listing is not another's.
			other.refused(wire.SchemaChanged, "p__echo", nil)
			wantEqual(t, "calls", r.Calls("echo"), 2)

			for len(told) > 0 {
				<-told
			}
			h.setPolicy("")
			isTold()
			wantEqual(t, "tools", len(c.pluginTools()), 0)
		})
	}
}

func TestSlowAndDeadPluginsHoldUpNothing(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	good, hung, dead := newRemote(t, plugintest.Stateless), newRemote(t, plugintest.Stateless), newRemote(t, plugintest.Stateless)
	release := make(chan struct{})
	hung.Intercept(func(w http.ResponseWriter, _ plugintest.Request, serve func(http.ResponseWriter)) {
		select {
		case <-release:
			serve(w)
		case <-t.Context().Done():
		}
	})
	dead.web.Config.SetKeepAlivesEnabled(false)
	dead.Intercept(func(http.ResponseWriter, plugintest.Request, func(http.ResponseWriter)) { panic(http.ErrAbortHandler) })
	c := h.serve(good.table(h, "good"), hung.table(h, "hung"), dead.table(h, "dead"), grant("g", "open", "token"))

	// All of this happens while the one plugin has answered nothing.
	c.awaitTool("good__echo")
	c.exits(0, shell("true"))
	c.refused(wire.SourceUnavailable, "dead__echo", nil)
	eventually(t, "both are reported", func() bool {
		return strings.Contains(c.pluginEntry("hung").Reason, "not answered yet") && h.warns(`dead__* cannot be used: the plugin "dead": it is unreachable`)
	})
	close(release)
	c.awaitTool("hung__echo")

	var ends []func()
	for range 32 {
		ends = append(ends, c.lost("hung__wait"))
		<-hung.Waiting
	}
	c.refused(wire.RateLimited, "hung__echo", nil)
	c.plugin("good__echo", nil)
	c.exits(0, shell("true"))
	hung.web.CloseClientConnections()
	for _, ended := range ends {
		ended()
	}
	wantEqual(t, "calls", hung.Calls("wait"), 32)
}

func TestPluginRefreshTokenSurvivesARestart(t *testing.T) {
	t.Parallel()
	h, r, issuer := anyHost(t), newRemote(t, plugintest.Stateless), &plugintest.Issuer{Lifetime: 3600}
	endpoint := httptest.NewTLSServer(issuer)
	defer endpoint.Close()
	h.addItem("account", "", "--kind", "json",
		"--field", "client_id=@"+h.ownerFile("id", plugintest.ClientID+"\n"),
		"--field", "refresh_token=@"+h.ownerFile("refresh", plugintest.FirstRefresh+"\n"))
	c := h.serve(r.table(h, "p", `item = "account"`, fmt.Sprintf(`oauth2 = { token_url = %q, scopes = ["read"] }`, endpoint.URL)))
	for n := 1; n <= 3; n++ {
		c.awaitPlugin("p")
		c.plugin("p__echo", nil)
		wantEqual(t, "whoami", c.plugin("p__whoami", nil), "Bearer **************")
		wantEqual(t, "credential", r.sent(t), fmt.Sprint("Bearer access-token-", n))
		wantEqual(t, "rotations", len(h.audit("--event", "item.rotate")), n)
		h.kill()
		h.start()
	}
}

func TestPluginWithAnItemFromVault(t *testing.T) {
	t.Parallel()
	v, h, r := startVault(t), emptyHost(t, singleUser), newRemote(t, plugintest.Stateless)
	policy := h.ownerFile("job.toml", h.vaultByToken(v)+vaultItem+strings.Replace(r.table(h, "p", `item = "npm"`), `agent = "builder"`, "", 1))
	front := h.command(h.agentUID, binary, "mcp", "--policy", policy)
	front.Dir = h.workspace
	c := h.connectTo(front, nil, nil)
	c.awaitPlugin("p")
	for n := 1; n <= 2; n++ {
		c.plugin("p__echo", nil)
		wantEqual(t, "credential", r.sent(t), fmt.Sprint("Bearer ", canary, "-", n))
		putNumber(v, n+1)
	}
	v.Allow("ci", "other/*")
	c.refused(wire.PermissionDenied, "p__echo", nil)
	v.Allow("ci", "ci/*")
	c.plugin("p__echo", nil)
	v.Kill()
	for range 3 {
		c.plugin("p__echo", nil)
	}
	c.refused(wire.SourceUnavailable, "p__echo", nil)
	wantEqual(t, "calls", r.Calls("echo"), 6)
}

// BenchmarkPluginCall is one call from the client to a server on loopback and
// back, with the listing and the two audit rows that go with it.
func BenchmarkPluginCall(b *testing.B) {
	h, r := anyHost(b), newRemote(b, plugintest.Stateless)
	c := h.serve(r.table(h, "p", `rate = "100000/s"`))
	c.awaitTool("p__echo")
	race(b, 1, 500, 0, []*contender{{name: "a plugin's tool, over HTTP", once: func() { c.plugin("p__echo", args{"n": 1}) }}})
}
