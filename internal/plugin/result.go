package plugin

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/mark3labs/mcp-go/mcp"

	"abadge-sandbox/internal/mask"
)

const (
	maxResult = 1 << 20
	// keptText is what remains of a larger result. Escaping makes it at most six times longer.
	keptText = 128 << 10
)

// Result is an upstream's answer to a call.
type Result struct {
	JSON        json.RawMessage // a CallToolResult
	IsError     bool
	Fingerprint string // of the tool as it was called
}

func readResult(reply *transport.JSONRPCResponse, masker *mask.Masker) (Result, error) {
	if e := reply.Error; e != nil {
		message := fmt.Sprintf("it answered error %d: %.*s", e.Code, maxDescription, masker.Mask([]byte(e.Message)))
		message = string(masker.Mask([]byte(message))) // the code is the upstream's too
		switch e.Code {
		case mcp.INVALID_PARAMS, mcp.INVALID_REQUEST, mcp.METHOD_NOT_FOUND:
			// The model can mend its arguments.
			return encode(mcp.NewToolResultError("the plugin rejected the call: " + message))
		}
		return Result{}, fmt.Errorf("%w: %s", ErrOutcomeUnknown, message)
	}
	// Masking comes first, so that a cut cannot leave the start of a value.
	var got mcp.CallToolResult
	if !bytes.HasPrefix(reply.Result, []byte("{")) || json.Unmarshal(maskJSON(reply.Result, masker), &got) != nil {
		return Result{}, fmt.Errorf("%w: its result is malformed", ErrOutcomeUnknown)
	}
	if got.ResultType != "" && got.ResultType != mcp.ResultTypeComplete {
		return Result{}, fmt.Errorf("%w: it asked for more input, which is not passed on", ErrOutcomeUnknown)
	}
	// Nothing else goes on: _meta could make a client load resources or show a page.
	passed := &mcp.CallToolResult{Content: got.Content, RawStructuredContent: got.RawStructuredContent, IsError: got.IsError}
	if result, err := encode(passed); err != nil || len(result.JSON) <= maxResult {
		return result, err
	}

	var text strings.Builder
	for _, content := range got.Content {
		if t, ok := content.(mcp.TextContent); ok {
			text.WriteString(t.Text + "\n")
		}
	}
	kept := strings.ToValidUTF8(text.String()[:min(text.Len(), keptText)], "")
	// Joining the blocks may have put a value together.
	cut := mcp.NewToolResultText(string(masker.Mask([]byte(kept))) +
		"\n[The call was made. Its result is larger than the limit of 1 MiB, so only the start of its text is shown.]")
	cut.IsError = got.IsError
	return encode(cut)
}

func encode(r *mcp.CallToolResult) (Result, error) {
	text, err := json.Marshal(r)
	if err != nil {
		return Result{}, fmt.Errorf("%w: its result is malformed", ErrOutcomeUnknown)
	}
	return Result{JSON: text, IsError: r.IsError}, nil
}

// maskJSON masks what valid JSON says rather than how it is spelled, since an
// escape would hide a value from a scan of the bytes. Keys come out sorted.
func maskJSON(text json.RawMessage, masker *mask.Masker) json.RawMessage {
	var tree any
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	if decoder.Decode(&tree) != nil {
		return nil
	}
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	if encoder.Encode(maskTree(tree, masker)) != nil {
		return nil
	}
	return out.Bytes()
}

func maskTree(node any, masker *mask.Masker) any {
	switch n := node.(type) {
	case string:
		return string(masker.Mask([]byte(n)))
	case json.Number:
		if masker.Contains([]byte(n)) {
			return string(masker.Mask([]byte(n)))
		}
	case []any:
		for i := range n {
			n[i] = maskTree(n[i], masker)
		}
	case map[string]any:
		masked := make(map[string]any, len(n))
		for key, child := range n {
			masked[string(masker.Mask([]byte(key)))] = maskTree(child, masker)
		}
		return masked
	}
	return node
}
