package integration

import (
	"encoding/json"
	"maps"
	"os/exec"
	"reflect"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"abadge-sandbox/internal/wire"
)

// args are a tool's arguments, as untyped as a model's.
type args map[string]any

// with returns a copy of a that also has more.
func (a args) with(more args) args {
	both := maps.Clone(a)
	maps.Copy(both, more)
	return both
}

// shell is a call that runs script with the item "token".
func shell(script string) args {
	return args{"itemId": "token", "command": "sh", "args": []string{"-c", script}}
}

// A client is the official SDK's, which shares no code with our server.
type client struct {
	t       testing.TB
	session *mcp.ClientSession
	front   *exec.Cmd
}

func (h *host) connect() *client {
	h.t.Helper()
	return h.connectTo(h.command(h.agentUID, binary, "mcp"), nil, nil)
}

func (h *host) connectTo(front *exec.Cmd, options *mcp.ClientOptions, session *mcp.ClientSessionOptions) *client {
	h.t.Helper()
	front.Stderr = &h.log
	s, err := mcp.NewClient(&mcp.Implementation{Name: "test", Version: "1"}, options).
		Connect(h.t.Context(), &mcp.CommandTransport{Command: front}, session)
	must(h.t, err)
	h.t.Cleanup(func() { s.Close() })
	return &client{h.t, s, front}
}

// try returns a result's text or the refusal, having checked the envelope. It is
// safe on any goroutine.
func (c *client) try(tool string, arguments args) (string, *wire.Error) {
	c.t.Helper()
	r, err := c.session.CallTool(c.t.Context(), &mcp.CallToolParams{Name: tool, Arguments: arguments})
	if err != nil {
		return "", wire.Fault("protocol error: " + err.Error())
	} else if len(r.Content) != 1 {
		return "", wire.Fault("want one block of content")
	}
	text := r.Content[0].(*mcp.TextContent).Text
	if strings.Contains(text, canary) {
		c.t.Errorf("%s returned a value", tool)
	}
	var members map[string]any
	var refusal wire.Error
	switch {
	case json.Unmarshal([]byte(text), &members) != nil:
		c.t.Errorf("%s: not JSON: %s", tool, text)
	case !r.IsError && !reflect.DeepEqual(r.StructuredContent, members):
		c.t.Errorf("%s: structuredContent differs from the text %s", tool, text)
	case !r.IsError:
		return text, nil
	case json.Unmarshal([]byte(text), &refusal) != nil || r.StructuredContent != nil,
		refusal.Code == "" && len(members) != 1,
		refusal.Code != "" && (len(members) != 4 || refusal.Hint == ""):
		c.t.Errorf("%s: bad error envelope %s", tool, text)
	}
	return "", &refusal
}

// call decodes the result of a call that must succeed.
func call[Result any](c *client, tool string, arguments args) Result {
	c.t.Helper()
	text, refusal := c.try(tool, arguments)
	if refusal != nil {
		c.t.Fatalf("%s %v: %s: %s (%s)", tool, arguments, refusal.Code, refusal.Message, refusal.Hint)
	}
	return decode[Result](c.t, text)
}

// refused checks that a call is refused with code, or is a fault if that is empty.
func (c *client) refused(code wire.Code, tool string, arguments args) wire.Error {
	c.t.Helper()
	text, refusal := c.try(tool, arguments)
	if refusal == nil || refusal.Code != code {
		c.t.Fatalf("%s %.300v: want %s, got %s%+v", tool, arguments, code, text, refusal)
	}
	return *refusal
}

func (c *client) run(arguments args) wire.Run {
	c.t.Helper()
	return call[wire.Run](c, "use_secret", arguments)
}

// exits runs a command and checks how it ended.
func (c *client) exits(code int, arguments args) wire.Run {
	c.t.Helper()
	r := c.run(arguments)
	if r.Status != wire.Exited || r.ExitCode == nil || *r.ExitCode != code {
		got, _ := json.Marshal(r)
		stderr, _ := c.try("read_output", args{"runId": r.RunID, "stream": "stderr"})
		c.t.Fatalf("%.300v: want exit %d, got %s %s", arguments, code, got, stderr)
	}
	return r
}

// output returns all that is kept of one stream.
func (c *client) output(r wire.Run, stream string) (text string) {
	c.t.Helper()
	for offset := new(int64); offset != nil; {
		page := call[wire.Output](c, "read_output", args{"runId": r.RunID, "stream": stream, "offset": *offset, "limit": 1 << 18})
		text, offset = text+page.Text, page.NextOffset
	}
	return text
}

// wait returns the result of a background run once it has ended.
func (c *client) wait(r wire.Run) wire.Run {
	c.t.Helper()
	return call[wire.Run](c, "get_run", args{"runId": r.RunID, "waitSeconds": patience.Seconds()})
}
