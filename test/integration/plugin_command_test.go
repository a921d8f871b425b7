package integration

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"abadge-sandbox/internal/plugin/plugintest"
	"abadge-sandbox/internal/wire"
)

func init() { probes["mcp-server"] = stdioServer }

// stdioServer takes a protocol version and the URL of an API. Each of its tools
// but "self" first asks the API for /TOOL, which lets a test count the calls.
func stdioServer(args []string) int {
	s, self := plugintest.NewServer(args[0]), rand.Text()
	s.Tool("self", "", func(context.Context, *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		return plugintest.Text(self + " " + os.Getenv("TOKEN")), nil
	})
	for _, name := range []string{"fetch", "crash", "hang"} {
		s.Tool(name, "", func(context.Context, *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
			req, _ := http.NewRequest(http.MethodGet, args[1]+"/"+name, nil)
			req.Header.Set("Authorization", "Bearer "+os.Getenv("TOKEN"))
			resp, err := http.DefaultClient.Do(req)
			if err != nil {
				return nil, err
			}
			defer resp.Body.Close()
			switch name {
			case "crash":
				fmt.Fprintln(os.Stderr, "out of cheese")
				os.Exit(3)
			case "hang":
				time.Sleep(time.Hour)
			}
			body, err := io.ReadAll(resp.Body)
			return plugintest.Text(fmt.Sprint(resp.StatusCode, " ", string(body))), err
		})
	}
	if s.Run(context.Background(), &mcp.StdioTransport{}) != nil {
		return 1
	}
	return 0
}

// commandPlugin is a whole policy with the plugin "p", whose grant has keys.
func commandPlugin(s *webService, version string, keys ...string) string {
	command := fmt.Sprintf(`[%q, "mcp-server", %q, %q]`, probe, version, s.url)
	return s.brokered(append(keys, "commands = ["+command+"]", "stdin = false", `workspace = "none"`)...) +
		"[plugin.p]\nagent = \"builder\"\ngrant = \"api\"\ntools = [\"*\"]\ncommand = " + command + "\n"
}

func (s *webService) count(path string) int {
	return len(slices.DeleteFunc(s.requests(), func(line string) bool { return !strings.Contains(line, path) }))
}

func echoesToken(w http.ResponseWriter, r *http.Request) {
	fmt.Fprint(w, r.Header.Get("Authorization"))
}

func TestPluginCommand(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		version := map[mode]string{multiUser: plugintest.Handshake, singleUser: plugintest.Stateless}[h.mode]
		h.showTools()
		s := h.webService(wantsCanary(echoesToken))
		policy := commandPlugin(s, version)
		c := h.serve(policy)
		if stderr := h.admin("policy", "check").stderr; strings.Contains(stderr, "plugin.p") {
			t.Errorf("policy check: %s", stderr)
		}
		c.awaitTool("p__fetch")
		wantEqual(t, "fetch", c.plugin("p__fetch", nil), "200 Bearer "+strings.Repeat("*", len(canary)))
		first := c.plugin("p__self", nil) // which would fail on the value
		wantEqual(t, "the process", h.connect().plugin("p__self", nil), first)
		large := strings.Repeat("x", 500<<10)
		wantEqual(t, "a large call", c.plugin("p__echo", args{"s": large}) == `{"s":"`+large+`"}`, true)

		// The agent cannot talk to the server behind the plugin's back.
		direct := args{"itemId": "token", "command": probe, "args": []string{"mcp-server", version, s.url}}
		c.exits(0, direct)
		c.refused(wire.PermissionDenied, "use_secret", direct.with(args{"stdin": "{}"}))

		refusal := c.refused(wire.OutcomeUnknown, "p__crash", nil)
		words := strings.Fields(refusal.Message)
		crashed := call[wire.Run](c, "get_run", args{"runId": words[len(words)-1]})
		wantEqual(t, "the crash", fmt.Sprint(*cmp.Or(crashed.ExitCode, new(-1)), c.output(crashed, "stderr"), c.output(crashed, "stdout")), "3out of cheese\n")
		second := c.plugin("p__self", nil)
		wantEqual(t, "a new process", second != first, true)

		h.adminWith("rotated-value", "item", "update", "token").ok()
		wantEqual(t, "after a rotation", c.plugin("p__fetch", nil), "401 who are you?\n")

		ended := c.lost("p__hang")
		eventually(t, "the call arrives", func() bool { return s.count("/hang") == 1 })
		h.setPolicy(policy + "enabled = false")
		ended()
		eventually(t, "the process is gone", func() bool { return h.status().Load.Runs == 0 })
		c.refused(wire.PermissionDenied, "p__fetch", nil)
		wantEqual(t, "calls", [3]int{s.count("/fetch"), s.count("/crash"), s.count("/hang")}, [3]int{2, 1, 1})
	})
}

func TestPluginCommandKeepsToItsGrant(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	h.showTools()
	s := h.webService(says("ok"))
	// The grant's timeout is not the server's, and its uses are the calls.
	c := h.serve(commandPlugin(s, plugintest.Stateless, "max_uses = 2", `timeout = "1ms"`))
	c.plugin("p__fetch", nil)
	c.plugin("p__fetch", nil)
	c.refused(wire.PermissionExpired, "p__fetch", nil)

	policy := commandPlugin(s, plugintest.Stateless)
	h.setPolicy(strings.Replace(policy, "100000/s", "1/h", 1))
	c.plugin("p__fetch", nil)
	c.refused(wire.RateLimited, "p__fetch", nil)
	h.setPolicy(commandPlugin(s, plugintest.Stateless, `expires = 2001-01-01`))
	c.refused(wire.PermissionExpired, "p__fetch", nil)
	h.setPolicy(commandPlugin(s, plugintest.Stateless, fmt.Sprintf(`deny = ["%s/fetch"]`, s.url)))
	wantEqual(t, "a denied request", c.plugin("p__fetch", nil)[:3], "403")
	h.setPolicy(strings.Replace(policy, `"mcp-server"`, `"another"`, 1))
	c.refused(wire.CommandDenied, "p__fetch", nil)
	wantEqual(t, "calls", s.count("/fetch"), 3)

	h.setPolicy(s.brokered() + "[plugin.p]\nagent = \"builder\"\ngrant = \"api\"\ntools = [\"*\"]\ncommand = [\"absent\"]\n")
	c.refused(wire.SourceUnavailable, "p__fetch", nil)
	eventually(t, "status says why", func() bool { return h.warns("exit code 127") })
}

func TestPluginCommandFollowsItsCertificateAndTakesNoSlot(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	h.showTools()
	s := h.webService(says("ok"))
	certificate := func(name string) string {
		cert, err := s.ca.Certificate(name)
		must(t, err)
		key, err := x509.MarshalPKCS8PrivateKey(cert.PrivateKey)
		must(t, err)
		return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert.Certificate[0]})) +
			string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}))
	}
	h.addItem("cert", certificate("first.test"))
	c := h.serve(commandPlugin(s, plugintest.Stateless, `client_cert = "cert"`), grant("busy", "open", "token"))
	for range 16 {
		c.run(shell("exec sleep 3600").with(args{"grant": "busy", "background": true}))
	}
	first := c.plugin("p__self", nil)
	wantEqual(t, "the process", c.plugin("p__self", nil), first)
	h.adminWith(certificate("second.test"), "item", "update", "cert").ok()
	wantEqual(t, "a new process", c.plugin("p__self", nil) != first, true)
}
