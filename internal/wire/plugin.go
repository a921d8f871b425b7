package wire

import "encoding/json"

// The front's operations for plugins.
const (
	OpListPluginTools Op = "list_plugin_tools"
	OpCallPlugin      Op = "call_plugin"
)

// PluginTools is the result of OpListPluginTools.
type PluginTools struct {
	// Digest changes with the tools. It is empty while the policy is invalid.
	Digest string       `json:"digest"`
	Tools  []PluginTool `json:"tools,omitempty"` // left out for a NoWait request
}

// PluginTool is one tool of a plugin, as the front offers it.
type PluginTool struct {
	Name        string          `json:"name"`
	Description string          `json:"description"`
	InputSchema json.RawMessage `json:"inputSchema"`
	Annotations json.RawMessage `json:"annotations"`
	Fingerprint string          `json:"fingerprint"`
}

// CallPlugin is the arguments of OpCallPlugin.
type CallPlugin struct {
	Tool        string          `json:"tool"`
	Fingerprint string          `json:"fingerprint,omitempty"` // as the client last saw it, if it has
	Arguments   json.RawMessage `json:"arguments,omitempty"`
}

// PluginResult is the result of OpCallPlugin.
type PluginResult struct {
	Result      json.RawMessage `json:"result"` // an MCP CallToolResult
	Fingerprint string          `json:"fingerprint"`
}

// Plugin tells an agent what one plugin offers, or why it cannot be used.
type Plugin struct {
	Name           string        `json:"name"`
	Usable         bool          `json:"usable"`
	Reason         string        `json:"reason,omitempty"`
	Tools          []string      `json:"tools"`
	Omitted        []OmittedTool `json:"omitted,omitempty"`
	Rate           string        `json:"rate"`
	TimeoutSeconds float64       `json:"timeoutSeconds"`
}

// OmittedTool is a tool that the policy allows and that cannot be used.
type OmittedTool struct {
	Tool   string `json:"tool"`
	Reason string `json:"reason"`
}
