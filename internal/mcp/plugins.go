package mcp

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"abadge-sandbox/internal/wire"
)

const (
	// listTimeout is longer than the keeper ever waits for a plugin.
	listTimeout = 3 * time.Second
	pollEvery   = 2 * time.Second
)

// pluginTools is what the client has been told of plugins' tools. Their names,
// and only theirs, hold "__".
type pluginTools struct {
	mu     sync.Mutex
	listed wire.PluginTools
	// seen has each tool's fingerprint as the client last saw it. Only a listing
	// replaces one, so a call planned before a change is refused until then.
	seen     map[string]string
	handlers map[string]server.ServerTool
	watching sync.Once
}

func isPluginTool(name string) bool { return strings.Contains(name, "__") }

// GetSessionTools gives mcp-go a handler for every plugin tool that has been
// called, listed or not, so that the keeper is the one to refuse and record it.
func (s *session) GetSessionTools() map[string]server.ServerTool {
	s.plugins.mu.Lock()
	defer s.plugins.mu.Unlock()
	return maps.Clone(s.plugins.handlers)
}

// SetSessionTools completes the interface. Nothing calls it.
func (*session) SetSessionTools(map[string]server.ServerTool) {}

// offerPlugins adds plugins' tools to the server, and watches them until ctx ends.
func (f *front) offerPlugins(ctx context.Context, hooks *server.Hooks) {
	p := &f.session.plugins
	p.seen, p.handlers = map[string]string{}, map[string]server.ServerTool{}
	hooks.AddAfterListTools(func(request context.Context, _ any, _ *mcp.ListToolsRequest, result *mcp.ListToolsResult) {
		result.Tools = slices.DeleteFunc(result.Tools, func(t mcp.Tool) bool { return isPluginTool(t.Name) })
		result.Tools = append(result.Tools, f.listPlugins(request)...)
		p.watching.Do(func() { go f.watchPlugins(ctx) })
	})
	hooks.AddBeforeCallTool(func(_ context.Context, _ any, request *mcp.CallToolRequest) {
		if name := request.Params.Name; isPluginTool(name) {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.handlers[name] = server.ServerTool{Tool: mcp.Tool{Name: name}, Handler: f.callPlugin}
		}
	})
}

// askPlugins returns no digest if the keeper cannot say.
func (f *front) askPlugins(ctx context.Context, noWait bool) (tools wire.PluginTools) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	data, err := f.keeper.Do(ctx, wire.Request{Op: wire.OpListPluginTools, NoWait: noWait})
	if err != nil || json.Unmarshal(data, &tools) != nil {
		return wire.PluginTools{}
	}
	return tools
}

// listPlugins keeps to the previous list while the daemon is away.
func (f *front) listPlugins(ctx context.Context) (tools []mcp.Tool) {
	p, now := &f.session.plugins, f.askPlugins(ctx, false)
	p.mu.Lock()
	defer p.mu.Unlock()
	if now.Digest != "" {
		p.listed = now
	}
	for _, t := range p.listed.Tools {
		tool := mcp.Tool{Name: t.Name, Description: t.Description, RawInputSchema: t.InputSchema}
		_ = json.Unmarshal(t.Annotations, &tool.Annotations) // the keeper encoded the same type
		tools, p.seen[t.Name] = append(tools, tool), t.Fingerprint
	}
	return tools
}

// watchPlugins tells the client, once for each change, that its list is out of date.
func (f *front) watchPlugins(ctx context.Context) {
	p, told := &f.session.plugins, ""
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(pollEvery):
		}
		now := f.askPlugins(ctx, true).Digest
		p.mu.Lock()
		listed := p.listed.Digest
		p.mu.Unlock()
		if now == "" {
			continue
		} else if now != listed && now != told {
			f.toolsChanged()
		}
		told = now
	}
}

func (f *front) toolsChanged() {
	f.server.SendNotificationToAllClients(mcp.MethodNotificationToolsListChanged, nil)
}

func (f *front) callPlugin(ctx context.Context, request mcp.CallToolRequest) (*mcp.CallToolResult, error) {
	defer f.reportProgress(request.Params.Meta)()
	p, name := &f.session.plugins, request.Params.Name
	p.mu.Lock()
	call := wire.CallPlugin{Tool: name, Fingerprint: p.seen[name], Arguments: request.Params.RawArguments}
	p.mu.Unlock()
	answer, err := wire.Call[wire.PluginResult](ctx, f.keeper, wire.OpCallPlugin, call, nil)
	if err != nil {
		if refused, ok := errors.AsType[*wire.Error](err); ok && refused.Code == wire.SchemaChanged {
			f.toolsChanged()
		}
		return refusal(err)
	}
	// A client that calls without listing is held to the schema of its first call.
	p.mu.Lock()
	if p.seen[name] == "" {
		p.seen[name] = answer.Fingerprint
	}
	p.mu.Unlock()
	var result mcp.CallToolResult
	return &result, json.Unmarshal(answer.Result, &result)
}
