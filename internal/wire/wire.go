// Package wire is the protocol between a front and the keeper. A connection
// carries one call: a line of JSON in, then lines of JSON out, of which the last
// holds the result or the error. Hanging up cancels the call.
//
// The keeper trusts nothing in a request, since the agent can write its own.
package wire

import (
	"encoding/json"
	"time"
)

// MaxRequest is the longest request line, in bytes.
const MaxRequest = 2 << 20

// Op names what is asked. An MCP tool's op is its name.
type Op string

// Agents' operations.
const (
	OpListItems    Op = "list_items"
	OpListGrants   Op = "list_grants"
	OpUseSecret    Op = "use_secret"
	OpMountSecret  Op = "mount_secret"
	OpReleaseMount Op = "release_mount"
	OpGetAudit     Op = "get_audit"
	OpGetRun       Op = "get_run"
	OpCancelRun    Op = "cancel_run"
	OpReadOutput   Op = "read_output"
)

// OpStatus is open to all; the other two are for the store's owner.
const (
	OpStatus Op = "status"
	OpLock   Op = "lock"
	OpUnlock Op = "unlock"
)

// Request is one call.
type Request struct {
	Op Op `json:"op"`
	// Args are a tool's arguments exactly as the model wrote them.
	Args json.RawMessage `json:"args,omitempty"`
	// Shell is set by the run command. It lies outside Args so that a model
	// with tools and no shell cannot reach it.
	Shell *Shell `json:"shell,omitempty"`
	// NoWait asks for what is already known of plugins.
	NoWait bool `json:"noWait,omitempty"`
}

// Shell is what the run command adds to use_secret.
type Shell struct {
	Agent string            `json:"agent,omitempty"` // the store's owner may act as any agent
	Debug bool              `json:"debug,omitempty"` // and see output that no grant shows
	Dir   string            `json:"dir,omitempty"`   // the default cwd, if it is in the workspace
	Env   map[string][]byte `json:"env,omitempty"`   // of which the grants' pass_env are used
	Stdin []byte            `json:"stdin,omitempty"`
}

// Reply is one line from the keeper. Exactly one field is set.
type Reply struct {
	Stdout []byte          `json:"stdout,omitempty"`
	Stderr []byte          `json:"stderr,omitempty"`
	Result json.RawMessage `json:"result,omitempty"`
	Error  *Error          `json:"error,omitempty"`
}

// None is the arguments of an operation that takes none.
type None struct{}

// Timestamp writes t as every result and audit row does.
func Timestamp(t time.Time) string { return t.UTC().Format("2006-01-02T15:04:05.000Z") }

// Status is the result of OpStatus.
type Status struct {
	Version     string   `json:"version"`
	Mode        string   `json:"mode"` // "multi-user" or "single-user"
	Locked      bool     `json:"locked"`
	PolicyValid bool     `json:"policyValid"`
	Caps        string   `json:"caps"`            // "cgroups" or "rlimits"
	Agent       string   `json:"agent,omitempty"` // who the caller is
	Warnings    []string `json:"warnings"`
	Load        *Load    `json:"load,omitempty"` // for the store's owner
}

// Load is what the daemon holds now.
type Load struct {
	PID        int `json:"pid"`
	Agents     int `json:"agents"`
	Grants     int `json:"grants"`
	Runs       int `json:"runs"`
	Mounts     int `json:"mounts"`
	Goroutines int `json:"goroutines"`
}

// Unlock is the arguments of OpUnlock. The passphrase stays with the command
// that asked for it.
type Unlock struct {
	Key []byte `json:"key"`
}
