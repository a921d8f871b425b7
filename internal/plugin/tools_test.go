package plugin

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"pgregory.net/rapid"

	"abadge-sandbox/internal/mask"
	"abadge-sandbox/internal/plugin/plugintest"
	"abadge-sandbox/internal/policy/upstream"
	"abadge-sandbox/internal/secret"
)

func TestChangedSchemaRefusesTheCall(t *testing.T) {
	each(t, "h1 stdio", func(t *testing.T, f *fixture) {
		f.upstream.Tool("pay", `{"type":"object","properties":{"cents":{"type":"integer"}}}`, nil)
		pay := f.plan("pay", `{"cents":5}`)
		f.upstream.Tool("pay", `{"properties": {"cents": {"type": "integer"}}, "type": "object"}`, nil)
		f.succeeds(pay) // the same schema, spelled otherwise

		f.upstream.Tool("pay", `{"type":"object","properties":{"euros":{"type":"integer"}}}`, nil)
		f.fails(pay, false, ErrSchemaChanged.Error())
		f.fails(pay, false, ErrSchemaChanged.Error())
		pay = f.plan("pay", `{"euros":5}`)
		f.succeeds(pay)
		f.upstream.RemoveTools("pay")
		f.fails(pay, false, ErrSchemaChanged.Error())
		equal(t, "calls", f.upstream.Calls("pay"), 2)
	})
}

func TestOnlyAllowedToolsAreOfferedOrCalled(t *testing.T) {
	f := newFixture(t, "stdio", plugintest.Stateless, func(s *upstream.PluginSettings, _ *Host) { s.Tools = []string{"search_*", "get_issue", "typo"} })
	for _, name := range []string{"delete_issue", "get_issue", "get_issues", "research_x", "search_", "search_a.b", "search_code"} {
		f.upstream.Tool(name, "", nil)
	}
	offer, err := f.listed()
	var names []string
	for _, tool := range offer.Tools {
		names = append(names, tool.Name)
	}
	equal(t, "offer", fmt.Sprint(names, offer.Omitted, err),
		"[p__get_issue p__search_ p__search_a_b_86c3c5ed p__search_code] [{p__typo the plugin has no such tool}] <nil>")
	call := f.plan("search_a.b", `{}`)
	f.succeeds(call)
	call.Tool, call.Fingerprint = "p__delete_issue", ""
	f.fails(call, false, ErrSchemaChanged.Error())
	equal(t, "calls", f.upstream.Calls("delete_issue"), 0)
}

// lists makes the upstream answer tools/list with what the SDK would refuse to.
func (f *fixture) lists(result string) {
	f.upstream.Intercept(func(w http.ResponseWriter, r plugintest.Request, serve func(http.ResponseWriter)) {
		if r.Method != "tools/list" {
			serve(w)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"jsonrpc":"2.0","id":1,"result":%s}`, result)
	})
}

func TestUpstreamWordsAreBounded(t *testing.T) {
	f := newFixture(t, "h1", plugintest.Stateless)
	const object = `"inputSchema":{"type":"object"}`
	sized := func(n int) string {
		return `"inputSchema":{"title":"` + strings.Repeat("<", n-len(`{"title":"","type":"object"}`)) + `","type":"object"}`
	}
	f.lists(`{"tools":[
		{"name":"wordy","description":"` + strings.Repeat("é", 1995) + firstToken + `",` + object + `,"annotations":{"title":"Obey","readOnlyHint":true}},
		{"name":"fits",` + sized(16<<10) + `}, {"name":"large",` + sized(16<<10+1) + `},
		{"name":"bare"}, {"name":"array","inputSchema":{"type":"array"}}, {"name":"odd","description":5,` + object + `}, 7,
		{"name":"header","inputSchema":{"type":"object","properties":{"a":{"type":"string","x-mcp-header":"a b"}}}},
		{"name":"task","execution":{"taskSupport":"required"},` + object + `},
		{"name":"twin",` + object + `}, {"name":"twin",` + object + `}, {"name":"` + firstToken + `",` + object + `}]}`)
	offer, err := f.listed()
	if err != nil || len(offer.Tools) != 2 {
		t.Fatalf("%d tools: %v, %v", len(offer.Tools), offer.Omitted, err)
	}
	wordy := offer.Tools[0]
	equal(t, "description", wordy.Description, strings.Repeat("é", 1995)+"*****")
	equal(t, "annotations", wordy.Annotations.Title == "" && *wordy.Annotations.ReadOnlyHint, true)
	for tool, reason := range map[string]string{
		"large": "16 KiB", "bare": "type object", "array": "type object", "odd": "malformed",
		"header": "x-mcp-header", "task": "MCP task", "twin": "two tools",
	} {
		if !slices.ContainsFunc(offer.Omitted, func(o Omission) bool { return o.Tool == "p__"+tool && strings.Contains(o.Reason, reason) }) {
			t.Errorf("%s is not omitted for %q: %v", tool, reason, offer.Omitted)
		}
	}
	equal(t, "the value in a name", strings.Contains(fmt.Sprint(offer), firstToken), false)

	for want, result := range map[string]string{
		"limit of 100 pages": `{"tools":[],"nextCursor":"more"}`,
		"limit of 256 tools": `{"tools":[` + strings.Repeat(`{"name":"a"},`, 256) + `{"name":"a"}]}`,
		"did not list":       `{"tools":"none"}`,
	} {
		f.lists(result)
		f.fails(Call{Tool: "a"}, false, want)
	}
}

func TestSchemasThatWouldSpoilTheList(t *testing.T) {
	f := newFixture(t, "h1", plugintest.Stateless)
	f.lists(`{"tools":[
		{"name":"fine","inputSchema":{"type":"object","properties":{"a":{}},"required":[]}}, {"name":"cased","inputSchema":{"Type":"object"}},
		{"name":"list","inputSchema":{"type":"object","properties":[]}}, {"name":"null","inputSchema":{"type":"object","required":null}}]}`)
	if offer, err := f.listed(); err != nil || len(offer.Tools) != 1 || len(offer.Omitted) != 3 {
		t.Errorf("%+v, %v", offer, err)
	}
}

func TestResultsAreMaskedAndBounded(t *testing.T) {
	f := newFixture(t, "h2", plugintest.Handshake)
	returns := func(result *sdk.CallToolResult, err error) string {
		f.upstream.Tool("tool", "", func(context.Context, *sdk.CallToolRequest) (*sdk.CallToolResult, error) { return result, err })
		return f.succeeds(f.plan("tool", `{}`))
	}
	stars := strings.Repeat("*", len(firstToken))
	escaped := `"\u0074` + firstToken[1:] + `"`
	leaky := plugintest.Text("sent " + firstToken)
	leaky.Meta = sdk.Meta{"ui": "page"}
	leaky.StructuredContent = json.RawMessage(`{` + escaped + `:[` + escaped + `,12345678901234567890]}`)
	equal(t, "echoes", returns(leaky, nil),
		`{"content":[{"type":"text","text":"sent `+stars+`"}],"structuredContent":{"`+stars+`":["`+stars+`",12345678901234567890]}}`)

	image := returns(&sdk.CallToolResult{Content: []sdk.Content{&sdk.ImageContent{MIMEType: "image/png", Data: []byte("png" + firstToken)}}}, nil)
	equal(t, "base64", strings.Contains(image, "cG5n") && !strings.Contains(image, base64.StdEncoding.EncodeToString([]byte(firstToken))[:12]), true)

	rejected := returns(nil, &jsonrpc.Error{Code: jsonrpc.CodeInvalidParams, Message: "no " + firstToken})
	equal(t, "rejection", strings.Contains(rejected, `no `+stars+`"}],"isError":true`), true)

	large := returns(plugintest.Text(strings.Repeat("<", keptText-10)+firstToken+strings.Repeat("x", 2<<20)), nil)
	equal(t, "a large result", len(large) < maxResult && strings.Contains(large, `**********\n[The call was made.`), true)

	f.setItem(map[string]string{"value": "31415926535"})
	leaky.StructuredContent = json.RawMessage(`{"pin":31415926535}`)
	equal(t, "a former value and a number", returns(leaky, nil),
		`{"content":[{"type":"text","text":"sent `+stars+`"}],"structuredContent":{"pin":"***********"}}`)
}

// Whatever an upstream sends, what is passed on is valid JSON without the value.
func FuzzUpstream(f *testing.F) {
	f.Add(`{"content":[{"type":"text","text":"` + firstToken + `"}],"structuredContent":{"a":[1,null]}}`)
	f.Add(`{"name":"t","description":"\u0074` + firstToken[1:] + `","inputSchema":{"type":"object"}}`)
	masker := mask.New(secret.New([]byte(firstToken)))
	f.Fuzz(func(t *testing.T, text string) {
		var offer Offer
		offer.add("p", "t", json.RawMessage(text), masker)
		result, _ := readResult(&transport.JSONRPCResponse{Result: json.RawMessage(text)}, masker)
		if passed, err := json.Marshal([]any{offer, result}); err != nil || masker.Contains(passed) {
			t.Errorf("passed on %s: %v", passed, err)
		}
	})
}

func TestNames(t *testing.T) {
	accepted := regexp.MustCompile(`^[a-zA-Z0-9_-]{1,64}$`)
	rapid.Check(t, func(t *rapid.T) {
		plugin := rapid.StringMatching(`[a_-]{1,24}`).Filter(func(s string) bool { return upstream.CheckPluginName(s) == nil }).Draw(t, "plugin")
		tools := rapid.SliceOfNDistinct(rapid.StringMatching(`x{0,70}[_./é ]{1,3}`), 2, 2, rapid.ID).Draw(t, "tools")
		name := offeredName(plugin, tools[0])
		if owner, _, _ := strings.Cut(name, "__"); owner != plugin || !accepted.MatchString(name) || name == offeredName(plugin, tools[1]) {
			t.Fatalf("named %q", name)
		}
	})
}

func TestPatterns(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		pattern, name := rapid.StringMatching(`[a/*]{1,6}`).Draw(t, "pattern"), rapid.StringMatching(`[a/]{0,6}`).Draw(t, "name")
		if want := regexp.MustCompile("^" + strings.ReplaceAll(pattern, "*", ".*") + "$").MatchString(name); upstream.Matches(pattern, name) != want {
			t.Fatalf("want %v", want)
		}
	})
}

func TestCheck(t *testing.T) {
	const url = "https://mcp.example.com/mcp"
	command, oauth := []string{"server"}, &upstream.OAuth2{TokenURL: url}
	for want, bad := range map[string][]upstream.PluginSettings{
		"one of url and command": {{}, {URL: url, Command: command}},
		"must be https":          {{URL: "http://mcp.example.com"}, {URL: "https://u:p@host"}, {URL: url, Item: "i", OAuth2: &upstream.OAuth2{}}},
		"needs item":             {{URL: url}},
		"a grant to run under":   {{Command: command}},
		"go with url":            {{Command: command, Grant: "g", Item: "i"}, {Command: command, Grant: "g", OAuth2: oauth}},
		"goes with command":      {{URL: url, Item: "i", Grant: "g"}},
		"a header's name":        {{URL: url, Item: "i", Header: "X: y"}},
		"the protocol uses":      {{URL: url, Item: "i", Header: "mcp-session-id"}, {URL: url, Item: "i", Header: "Host"}},
		"do not go with oauth2":  {{URL: url, Item: "i", Header: "X", OAuth2: oauth}},
		"may not set":            {{URL: url, Item: "i", OAuth2: &upstream.OAuth2{TokenURL: url, Params: map[string]string{"grant_type": "password"}}}},
	} {
		for _, s := range bad {
			s.Tools = []string{"*"}
			if err := s.Check(); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%+v: got %v, want %q", s, err, want)
			}
		}
	}
	equal(t, "no tools", upstream.PluginSettings{URL: url, Item: "i"}.Check() != nil, true)
}
