package plugin

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/mark3labs/mcp-go/mcp"

	"abadge-sandbox/internal/mask"
	"abadge-sandbox/internal/policy/upstream"
)

// The upstream's words steer the model and fill its context, so they are bounded.
const (
	maxDescription = 2000 // characters
	maxSchema      = 16 << 10
	maxTools       = 256 // allowed by one plugin's patterns
	maxPages       = 100
	maxName        = 64 // what model providers accept
	maxUpstream    = 128
)

// Tool is an upstream's tool as it is offered to the model.
type Tool struct {
	Name        string // PLUGIN__TOOL
	Description string
	InputSchema json.RawMessage
	Annotations mcp.ToolAnnotation
	// Fingerprint changes when a call planned earlier may no longer fit.
	Fingerprint string

	upstream string
}

// Omission is a tool, or a pattern, that the policy allows and that is not offered.
type Omission struct{ Tool, Reason string }

// Offer is what a plugin has for its agent.
type Offer struct {
	Tools   []Tool
	Omitted []Omission
}

func (o Offer) find(name string) (Tool, bool) {
	i := slices.IndexFunc(o.Tools, func(t Tool) bool { return t.Name == name })
	if i < 0 {
		return Tool{}, false
	}
	return o.Tools[i], true
}

// definition is a tool as the upstream lists it. Its output schema is not passed
// on: a client would hold results to it, and a masked or cut one may not fit.
type definition struct {
	Name        string
	Description string
	InputSchema json.RawMessage
	Annotations mcp.ToolAnnotation
	Execution   struct{ TaskSupport string }
}

// list asks the upstream for its tools, and remembers the answer for Offer.
func (c *Client) list(ctx context.Context, l lease) (Offer, error) {
	ctx, cancel := context.WithTimeout(ctx, setupTimeout)
	defer cancel()
	var offer Offer
	var cursor string
	unmatched := slices.Clone(c.settings.Tools)
	for pages := 1; ; pages++ {
		reply, err := l.request(ctx, mcp.MethodToolsList, params{Cursor: cursor}, nil)
		if err != nil {
			return Offer{}, err
		}
		var page struct {
			Tools      []json.RawMessage
			NextCursor string
		}
		if reply.Error != nil || json.Unmarshal(reply.Result, &page) != nil {
			return Offer{}, errors.New("it did not list its tools")
		}
		for _, raw := range page.Tools {
			var named struct{ Name string }
			if json.Unmarshal(raw, &named) == nil && named.Name != "" && c.settings.Allows(named.Name) {
				unmatched = slices.DeleteFunc(unmatched, func(pattern string) bool { return upstream.Matches(pattern, named.Name) })
				offer.add(c.name, named.Name, raw, l.masker)
			}
			if len(offer.Tools)+len(offer.Omitted) > maxTools {
				return Offer{}, fmt.Errorf("tools allows more than the limit of %d tools", maxTools)
			}
		}
		if cursor = page.NextCursor; cursor == "" {
			break
		}
		if pages == maxPages {
			return Offer{}, fmt.Errorf("its list of tools is longer than the limit of %d pages", maxPages)
		}
	}
	offer.omitClashes()
	for _, pattern := range unmatched {
		offer.Omitted = append(offer.Omitted, Omission{c.name + "__" + pattern, "the plugin has no such tool"})
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.listing.offer, c.listing.err = offer, nil
	return offer, nil
}

func (o *Offer) add(plugin, upstream string, raw json.RawMessage, masker *mask.Masker) {
	name := offeredName(plugin, string(masker.Mask([]byte(upstream))))
	var d definition
	var reason string
	switch {
	case json.Unmarshal(maskJSON(raw, masker), &d) != nil || d.Name != upstream || len(upstream) > maxUpstream:
		reason = "its name or definition is malformed"
	case len(d.InputSchema) > maxSchema:
		reason = "its schema is larger than the limit of 16 KiB"
	// Clients reject a whole list for one such tool, ours included.
	case !isObjectSchema(d.InputSchema):
		reason = "its schema is not of type object, or its properties or required are malformed"
	case mcp.ValidateParamHeaderAnnotations(&mcp.Tool{RawInputSchema: d.InputSchema}) != nil:
		reason = "its schema has an invalid x-mcp-header"
	case d.Execution.TaskSupport == "required":
		reason = "it runs only as an MCP task"
	}
	if reason != "" {
		o.Omitted = append(o.Omitted, Omission{name, reason})
		return
	}
	d.Annotations.Title = ""
	o.Tools = append(o.Tools, Tool{
		Name:        name,
		upstream:    upstream,
		Description: fmt.Sprintf("%.*s", maxDescription, d.Description),
		InputSchema: d.InputSchema,
		Annotations: d.Annotations,
		// maskJSON has sorted the keys and dropped the spaces.
		Fingerprint: fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q%s", upstream, d.InputSchema))),
	})
}

// isObjectSchema checks the three members that MCP itself gives a type.
func isObjectSchema(raw json.RawMessage) bool {
	var schema map[string]json.RawMessage
	var properties map[string]map[string]json.RawMessage
	var required []string
	if json.Unmarshal(raw, &schema) != nil || string(schema["type"]) != `"object"` {
		return false
	}
	if text, ok := schema["properties"]; ok && (json.Unmarshal(text, &properties) != nil || properties == nil) {
		return false
	}
	text, ok := schema["required"]
	return !ok || json.Unmarshal(text, &required) == nil && required != nil
}

// omitClashes leaves out every tool whose name is taken twice, so that the
// order of a listing never decides what a name means.
func (o *Offer) omitClashes() {
	count := map[string]int{}
	for _, t := range o.Tools {
		if count[t.Name]++; count[t.Name] == 2 {
			o.Omitted = append(o.Omitted, Omission{t.Name, "the plugin has two tools of this name"})
		}
	}
	o.Tools = slices.DeleteFunc(o.Tools, func(t Tool) bool { return count[t.Name] > 1 })
}

// offeredName depends on its arguments alone, so a tool keeps its name whatever
// else comes or goes. No tool of ours has "__" in its name.
func offeredName(plugin, tool string) string {
	name := plugin + "__" + tool
	if len(name) <= maxName && !strings.ContainsFunc(name, upstream.UnsafeInName) {
		return name
	}
	safe := strings.Map(func(r rune) rune {
		if upstream.UnsafeInName(r) {
			return '_'
		}
		return r
	}, name)
	return fmt.Sprintf("%.*s_%.4x", maxName-9, safe, sha256.Sum256([]byte(tool)))
}
