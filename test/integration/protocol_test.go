package integration

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"abadge-sandbox/internal/wire"
)

const initialize = `{"jsonrpc":"2.0","id":0,"method":"initialize","params":{"protocolVersion":"2025-06-18","capabilities":{},"clientInfo":{"name":"t","version":"1"}}}` + "\n"

func toolCall(id int, tool string, arguments args) string {
	line, _ := json.Marshal(args{"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": args{"name": tool, "arguments": arguments}})
	return string(line) + "\n"
}

type response struct {
	ID     *int
	Result *struct {
		IsError           bool
		StructuredContent wire.Run
	}
	Error *struct {
		Code    int
		Message string
	}
}

// A rawFront is spoken to line by line, as no well-behaved client would.
type rawFront struct {
	t   testing.TB
	cmd *exec.Cmd
	in  io.WriteCloser
	out *bufio.Reader
}

func (h *host) rawFront(flags ...string) *rawFront {
	cmd := h.command(h.agentUID, binary, append([]string{"mcp"}, flags...)...)
	cmd.Dir, cmd.Stderr = h.workspace, &h.log
	in, err := cmd.StdinPipe()
	must(h.t, err)
	out, err := cmd.StdoutPipe()
	must(h.t, err)
	must(h.t, cmd.Start())
	h.t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	f := &rawFront{h.t, cmd, in, bufio.NewReader(out)}
	f.ask(initialize)
	return f
}

func (f *rawFront) send(text string) {
	f.t.Helper()
	_, err := io.WriteString(f.in, text)
	must(f.t, err)
}

func (f *rawFront) ask(text string) response {
	f.t.Helper()
	f.send(text)
	line, err := f.out.ReadString('\n')
	must(f.t, err)
	return decode[response](f.t, line)
}

func TestEveryCallIsAnsweredAfterEOF(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		h.serve(open())
		front := h.command(h.agentUID, binary, "mcp")
		input := initialize
		for id := 1; id <= 8; id++ {
			input += toolCall(id, "use_secret", shell(fmt.Sprint("sleep 0.2; exit ", id)))
		}
		front.Stdin = strings.NewReader(strings.TrimSpace(input))
		answered := 0
		for line := range strings.Lines(h.execute(front).ok()) {
			if id := *decode[response](t, line).ID; strings.Contains(line, fmt.Sprintf(`"exitCode":%d,`, id)) {
				answered++
			} else if id != 0 {
				t.Errorf("reply: %s", line)
			}
		}
		if answered != 8 || h.status().Load.Runs != 0 {
			t.Errorf("%d calls were answered", answered)
		}
	})
}

func TestCancellingKillsAndSendsNoReply(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		c := h.serve(open())
		f := h.rawFront()
		f.send(toolCall(1, "use_secret", sleeper.with(args{"background": false, "callId": "one"})))
		command := h.awaitRunning(sleeperLine)
		f.send(`{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":1}}` + "\n")
		awaitDeath(t, command)
		if r := f.ask(toolCall(2, "use_secret", shell("exit 2"))); *r.ID != 2 || *r.Result.StructuredContent.ExitCode != 2 {
			t.Errorf("the next reply is %+v", r)
		}
		f.in.Close()
		if rest, _ := io.ReadAll(f.out); len(rest) > 0 {
			t.Errorf("a late reply: %s", rest)
		}
		if r := call[wire.Run](c, "get_run", args{"callId": "one", "waitSeconds": 20}); r.Status != wire.Cancelled {
			t.Errorf("get_run: %+v", r)
		}

		// A front that dies cancels its calls too.
		f = h.rawFront()
		f.send(toolCall(1, "use_secret", sleeper.with(args{"background": false})))
		command = h.awaitRunning(sleeperLine)
		must(t, f.cmd.Process.Kill())
		awaitDeath(t, command)
	})
}

func TestBadLinesGetErrorsAndTheFrontGoesOn(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	h.serve(open())
	f := h.rawFront()
	for _, c := range []struct {
		line string
		code int
	}{
		{"hunter2", -32700},
		{`{"jsonrpc":"2.0","id":1,"method":`, -32700},
		{"\xff\xfe\x00", -32700},
		{`[{"jsonrpc":"2.0","id":1,"method":"ping"}]`, -32600},
		{`{"jsonrpc":"2.0","id":1,"method":7}`, -32600},
		{`{"jsonrpc":"2.0","id":1,"method":"no/such"}`, -32601},
		{strings.TrimSpace(toolCall(1, "lock", nil)), -32602},
	} {
		if r := f.ask(c.line + "\n"); r.Error == nil || r.Error.Code != c.code || strings.Contains(r.Error.Message, "hunter2") {
			t.Errorf("%q: %+v", c.line, r.Error)
		}
	}
	r := f.ask(toolCall(7, "use_secret", shell("true").with(args{"stdin": strings.Repeat("x", 8<<20)})))
	if r.ID == nil || *r.ID != 7 || !strings.Contains(r.Error.Message, "2 MiB") {
		t.Errorf("an oversize line: %+v", r)
	}
	twice := strings.Replace(toolCall(8, "use_secret", shell("true")), `"command":"sh"`, `"command":"ls","command":"sh"`, 1)
	if r := f.ask(twice); !r.Result.IsError {
		t.Error("a repeated argument was accepted")
	}
	if r := f.ask("\r\n\ufeff" + strings.Replace(toolCall(9, "use_secret", shell("exit 9")), "\n", "\r\n", 1)); *r.Result.StructuredContent.ExitCode != 9 {
		t.Errorf("after all that: %+v", r)
	}
}

func TestArgumentsAreDecodedStrictly(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	c := h.serve(open())
	for _, bad := range []args{
		{"Command": "ls"}, {"shell": args{"debug": true}}, {"args": "one string"}, {"args": []int{1}}, {"args": []string{"a\x00b"}},
		{"command": ""}, {"itemId": ""}, {"itemId": "a/b/c"}, {"profileId": "default"}, {"delivery": "pigeon"}, {"timeoutSeconds": -1},
		{"also": []args{{"ItemId": "token"}}}, {"also": []args{{}}}, {"callId": strings.Repeat("x", 129)},
		{"args": []string{strings.Repeat("x", 128<<10)}}, {"args": make([]string, 20_002)},
	} {
		c.refused(wire.ValidationError, "use_secret", shell("true").with(bad))
	}
	for _, limit := range []any{0, 101, 1.5, "5"} {
		c.refused(wire.ValidationError, "get_audit", args{"limit": limit})
	}
	c.refused(wire.ValidationError, "list_items", args{"all": true})
	c.refused(wire.PermissionDenied, "use_secret", shell(strings.Repeat(`\\",`, 30_000)).with(args{"itemId": "absent"}))
	if ran := h.audit("--event", "access", "--result", "allowed"); len(ran) > 0 {
		t.Errorf("something ran: %+v", ran)
	}
}

func TestToolsSuitEveryClient(t *testing.T) {
	t.Parallel()
	// With no daemon: a client starts its servers before anyone checks.
	c := emptyHost(t, singleUser).connect()
	list, err := c.session.ListTools(t.Context(), nil)
	must(t, err)
	var check func(path string, schema any)
	check = func(path string, schema any) {
		s, _ := schema.(map[string]any)
		kind, isString := s["type"].(string)
		if !isString || s["oneOf"] != nil || s["anyOf"] != nil || s["allOf"] != nil || s["additionalProperties"] != nil {
			t.Errorf("%s: %v", path, schema)
		}
		switch kind {
		case "array":
			check(path+"[]", s["items"])
		case "object":
			for name, property := range s["properties"].(map[string]any) {
				check(path+"."+name, property)
			}
		}
	}
	readOnly := map[string]bool{
		"list_items": true, "list_grants": true, "get_audit": true, "get_run": true, "read_output": true,
		"use_secret": false, "mount_secret": false, "release_mount": false, "cancel_run": false,
	}
	for _, tool := range list.Tools {
		check(tool.Name, tool.InputSchema)
		schema, _ := json.Marshal(tool.InputSchema)
		want, known := readOnly[tool.Name]
		if delete(readOnly, tool.Name); !known || tool.Annotations.ReadOnlyHint != want || len(tool.Description) >= 2000 || len(schema) >= 16<<10 {
			t.Errorf("%s: %+v", tool.Name, tool.Annotations)
		}
	}
	if len(readOnly) > 0 {
		t.Errorf("missing tools: %v", readOnly)
	}
	if r := c.refused("", "list_items", nil); !strings.Contains(r.Message, "not running") {
		t.Errorf("with no daemon: %s", r.Message)
	}
}

func TestProgressIsReported(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	h.serve(open())
	var heard atomic.Int32
	c := h.connectTo(h.command(h.agentUID, binary, "mcp"), &mcp.ClientOptions{
		ProgressNotificationHandler: func(_ context.Context, r *mcp.ProgressNotificationClientRequest) {
			if r.Params.ProgressToken == "mine" {
				heard.Add(1)
			}
		},
	}, nil)
	params := &mcp.CallToolParams{Name: "use_secret", Arguments: sleeper.with(args{"background": false})}
	params.SetProgressToken("mine")
	go func() { _, _ = c.session.CallTool(t.Context(), params) }()
	eventually(t, "progress is reported", func() bool { return heard.Load() > 0 })
}

func TestGarbageOnTheSocket(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	c := h.serve(open())
	noise := make([]byte, 1<<16)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	for _, garbage := range []string{
		"GET /hunter2 HTTP/1.1\r\n\r\n", string(noise), "\n", "null\n", "[]\n", `{"op":"hunter2"}` + "\n", `{"op":"status","hunter2":1}` + "\n",
		`{"op":"status"`, strings.Repeat("[", 1<<20) + "\n", strings.Repeat("x", 3<<20),
	} {
		conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: h.home + "/daemon.sock"})
		must(t, err)
		// The keeper may answer before it has read everything.
		_, _ = io.WriteString(conn, garbage)
		_ = conn.CloseWrite()
		line, err := bufio.NewReader(conn).ReadString('\n')
		must(t, err)
		conn.Close()
		if reply := decode[wire.Reply](t, line); reply.Error == nil || reply.Error.Code != wire.ValidationError || strings.Contains(line, "hunter2") {
			t.Errorf("%.30q: %s", garbage, line)
		}
	}
	c.exits(0, shell("true"))
	if rows := h.audit("--result", "denied"); len(rows) != 10 {
		t.Errorf("%d refusals were audited", len(rows))
	}
	if strings.Contains(h.log.String(), "hunter2") {
		t.Error("the log repeats the garbage")
	}
}

func TestTheCallerIsKnownByUID(t *testing.T) {
	t.Parallel()
	h := newHost(t, multiUser)
	otherUID := newUID()
	c := h.serve(open(), fmt.Sprintf("[agent.other]\nuser = '%d'", otherUID))
	for _, uid := range []int{0, newUID()} {
		stranger := h.connectTo(h.command(uid, binary, "mcp"), nil, nil)
		stranger.refused(wire.Unauthorized, "list_items", nil)
		stranger.refused(wire.Unauthorized, "use_secret", shell("true").with(args{"stdin": strings.Repeat("x", 1<<20)}))
		h.execute(h.command(uid, binary, "status")).ok()
		if rows := h.audit("--result", "denied", "-n", "1"); rows[0].Detail != fmt.Sprint("uid ", uid) {
			t.Errorf("the denial's row: %+v", rows)
		}
	}

	// One agent has no way to what is another's.
	run := c.run(sleeper.with(args{"callId": "mine"}))
	mount := call[wire.Mount](c, "mount_secret", args{"itemId": "token"})
	other := h.connectTo(h.command(otherUID, binary, "mcp"), nil, nil)
	other.refused(wire.PermissionDenied, "use_secret", shell("true").with(args{"callId": "mine"}))
	other.refused(wire.MountNotFound, "use_secret", args{"command": "true", "mountIds": []string{mount.MountID}})
	other.refused(wire.MountNotFound, "release_mount", args{"mountId": mount.MountID})
	other.refused(wire.RunNotFound, "get_run", args{"callId": "mine"})
	for _, tool := range []string{"get_run", "cancel_run", "read_output"} {
		other.refused(wire.RunNotFound, tool, args{"runId": run.RunID})
	}
	for _, e := range call[wire.Entries](other, "get_audit", nil).Entries {
		if e.AgentID != "other" {
			t.Errorf("another's entry: %+v", e)
		}
	}

	// Nor has an agent the owner's powers.
	h.agent("run", "--debug", "--item", "token", "--", "env").fails(125, "UNAUTHORIZED")
	h.execute(h.command(otherUID, binary, "run", "--agent", "builder", "--item", "token", "--", "true")).fails(125, "UNAUTHORIZED")
	h.agent("item", "list").fails(1, "belongs to another account")
	lock := fmt.Sprintf(`import socket; s = socket.socket(socket.AF_UNIX); s.connect('%s/daemon.sock'); s.send(b'{"op":"lock"}\n'); print(s.recv(999))`, h.home)
	if reply := h.unconfined(needProgram(t, "python3"), "-c", lock).ok(); !strings.Contains(reply, "UNAUTHORIZED") || h.status().Locked {
		t.Errorf("an agent's lock: %s", reply)
	}
}
