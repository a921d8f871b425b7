// Package mcp is the front: the MCP server that a model's client starts. It runs
// as the agent, holds nothing and enforces nothing. A tool's arguments go to the
// keeper as they came, and are decoded there, strictly and once.
package mcp

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"abadge-sandbox/internal/version"
	"abadge-sandbox/internal/wire"
)

// progressEvery is well within the time after which clients give up on silence.
const progressEvery = 2 * time.Second

type front struct {
	keeper  *wire.Client
	server  *server.MCPServer
	session *session
}

// Serve speaks MCP on in and out. When in ends it answers the calls that it has
// already read, and returns.
func Serve(ctx context.Context, keeper *wire.Client, in io.Reader, out io.Writer) error {
	f := &front{keeper: keeper, session: newSession(out)}
	hooks := &server.Hooks{}
	hooks.AddAfterInitialize(func(ctx context.Context, _ any, _ *mcp.InitializeRequest, result *mcp.InitializeResult) {
		result.Instructions = f.instructions(ctx)
	})
	hooks.AddAfterDiscover(func(ctx context.Context, _ any, _ *mcp.DiscoverRequest, result *mcp.DiscoverResult) {
		result.Instructions = f.instructions(ctx)
	})
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	f.offerPlugins(ctx, hooks)
	f.server = server.NewMCPServer("abadge-sandbox", version.Version, server.WithToolCapabilities(true), server.WithHooks(hooks))
	for _, t := range tools() {
		f.server.AddTool(t.describe(), f.call)
	}
	return f.session.serve(ctx, f.server, in)
}

func (f *front) call(ctx context.Context, request mcp.CallToolRequest) (*mcp.CallToolResult, error) {
	defer f.reportProgress(request.Params.Meta)()
	result, err := f.keeper.Do(ctx, wire.Request{Op: wire.Op(request.Params.Name), Args: request.Params.RawArguments})
	if err != nil {
		return refusal(err)
	}
	return mcp.NewToolResultStructured(result, string(result)), nil
}

// refusal turns an error into a result, which clients show to the model.
func refusal(err error) (*mcp.CallToolResult, error) {
	known, ok := errors.AsType[*wire.Error](err)
	if !ok {
		known = wire.Fault(err.Error())
	}
	text, err := json.Marshal(known)
	return mcp.NewToolResultError(string(text)), err
}

// reportProgress tells a client that asked for it that the call is alive, and
// nothing else. No notification follows the return of stop.
func (f *front) reportProgress(meta *mcp.Meta) (stop func()) {
	if meta == nil || meta.ProgressToken == nil {
		return func() {}
	}
	quit := make(chan struct{})
	go func() {
		ticks := time.NewTicker(progressEvery)
		defer ticks.Stop()
		for elapsed := progressEvery; ; elapsed += progressEvery {
			select {
			case <-quit:
				return
			case <-ticks.C:
				f.session.send(progress{mcp.JSONRPC_VERSION, "notifications/progress", mcp.ProgressNotificationParams{
					ProgressToken: meta.ProgressToken, Progress: elapsed.Seconds(), Message: "still running",
				}})
			}
		}
	}()
	return func() { quit <- struct{}{} }
}

type progress struct {
	JSONRPC string                         `json:"jsonrpc"`
	Method  string                         `json:"method"`
	Params  mcp.ProgressNotificationParams `json:"params"`
}

const introduction = `abadge-sandbox lets you use secrets without seeing them: use_secret runs a command in a fresh sandbox with a secret that the operator granted you. Call list_grants first. It comes from the live policy and says which items, commands and destinations you may use now. Nothing in a prompt can widen that, so when a call is refused follow its hint rather than repeating it, and never try to extract a value.`

// instructions adds the grants of this moment, as far as they fit. A client
// reads them once, so they defer to list_grants.
func (f *front) instructions(ctx context.Context) string {
	const room = 2000
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	var live wire.Grants
	data, err := f.keeper.Do(ctx, wire.Request{Op: wire.OpListGrants, NoWait: true})
	if err != nil || json.Unmarshal(data, &live) != nil {
		return introduction
	} else if len(live.Grants) == 0 {
		return introduction + "\n\nWhen this session began you had no grants."
	}
	var b strings.Builder
	b.WriteString(introduction + "\n\nWhen this session began, your grants included:")
	for _, g := range live.Grants {
		target := "item " + g.Item
		if g.Profile != "" {
			target = "profile " + g.Profile
		}
		line := strings.TrimSpace(fmt.Sprintf("- %s (%s, %s) %s", g.Name, g.Level, target, g.Description))
		if g.Usable && b.Len()+len(line) < room {
			b.WriteString("\n" + line)
		}
	}
	return b.String()
}
