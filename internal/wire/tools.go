package wire

// Secret picks one item and how it is delivered.
type Secret struct {
	ItemID     string `json:"itemId,omitempty"`
	Field      string `json:"field,omitempty"`
	EnvVarName string `json:"envVarName,omitempty"`
	Delivery   string `json:"delivery,omitempty"`
	Grant      string `json:"grant,omitempty"`
}

// UseSecret is the arguments of use_secret.
type UseSecret struct {
	Command string   `json:"command"`
	Args    []string `json:"args,omitempty"`
	Secret
	ProfileID      string   `json:"profileId,omitempty"`
	Also           []Secret `json:"also,omitempty"`
	MountIDs       []string `json:"mountIds,omitempty"`
	Purpose        string   `json:"purpose,omitempty"`
	Cwd            string   `json:"cwd,omitempty"`
	Stdin          string   `json:"stdin,omitempty"`
	TimeoutSeconds *float64 `json:"timeoutSeconds,omitempty"`
	Background     bool     `json:"background,omitempty"`
	CallID         string   `json:"callId,omitempty"`
}

// RunStatus is where a run stands.
type RunStatus string

// All but Running are final.
const (
	Running   RunStatus = "running"
	Exited    RunStatus = "exited"
	Timeout   RunStatus = "timeout"
	Cancelled RunStatus = "cancelled"
	Revoked   RunStatus = "revoked"
	Unknown   RunStatus = "unknown"
)

// Run is the result of use_secret, get_run and cancel_run.
type Run struct {
	ExitCode        *int      `json:"exitCode"` // null while running, and if unknown
	DurationMs      int64     `json:"durationMs"`
	OutputLineCount LineCount `json:"outputLineCount"`
	Truncated       bool      `json:"truncated"`
	InjectedCount   int       `json:"injectedCount,omitempty"`
	Hint            string    `json:"hint,omitempty"`
	RunID           string    `json:"runId"`
	Status          RunStatus `json:"status"`
	Blocked         []string  `json:"blocked,omitempty"`
}

// LineCount is the lines in the first 8192 bytes of each stream.
type LineCount struct {
	Stdout int `json:"stdout"`
	Stderr int `json:"stderr"`
}

// GetRun is the arguments of get_run.
type GetRun struct {
	RunID       string  `json:"runId,omitempty"`
	CallID      string  `json:"callId,omitempty"`
	WaitSeconds float64 `json:"waitSeconds,omitempty"`
}

// CancelRun is the arguments of cancel_run.
type CancelRun struct {
	RunID string `json:"runId"`
}

// ReadOutput is the arguments of read_output.
type ReadOutput struct {
	RunID  string `json:"runId"`
	Stream string `json:"stream,omitempty"`
	Offset int64  `json:"offset,omitempty"`
	Limit  *int   `json:"limit,omitempty"`
}

// Output is the result of read_output.
type Output struct {
	Text       string `json:"text"`
	NextOffset *int64 `json:"nextOffset,omitempty"`
}

// MountSecret is the arguments of mount_secret.
type MountSecret struct {
	ItemID   string `json:"itemId"`
	Field    string `json:"field,omitempty"`
	Filename string `json:"filename,omitempty"`
	Purpose  string `json:"purpose,omitempty"`
	Grant    string `json:"grant,omitempty"`
}

// Mount is the result of mount_secret.
type Mount struct {
	MountID     string `json:"mountId"`
	Permissions string `json:"permissions"`
	ExpiresIn   string `json:"expiresIn"`
}

// ReleaseMount is the arguments of release_mount.
type ReleaseMount struct {
	MountID string `json:"mountId"`
}

// Released is the result of release_mount.
type Released struct {
	Released bool   `json:"released"`
	MountID  string `json:"mountId"`
}

// Items is the result of list_items.
type Items struct {
	Items []Item `json:"items"`
}

// Item is all that an agent learns of an item.
type Item struct {
	ID             string `json:"id"`
	Label          string `json:"label"`
	StorageMode    string `json:"storageMode"`
	CryptoVersion  int    `json:"cryptoVersion"`
	ContentVersion int    `json:"contentVersion"`
	ProfileID      string `json:"profileId"`
	CreatedAt      string `json:"createdAt"`
	UpdatedAt      string `json:"updatedAt"`
}

// GetAudit is the arguments of get_audit.
type GetAudit struct {
	ItemID string `json:"itemId,omitempty"`
	Limit  *int   `json:"limit,omitempty"`
}

// Entries is the result of get_audit.
type Entries struct {
	Entries []Entry `json:"entries"`
}

// Entry is an agent's view of one audit row.
type Entry struct {
	ID             int64     `json:"id"`
	OrganizationID string    `json:"organizationId"`
	UserID         *string   `json:"userId"`
	AgentID        string    `json:"agentId"`
	ItemID         *string   `json:"itemId"`
	ProfileID      *string   `json:"profileId"`
	Surface        string    `json:"surface"`
	EventType      string    `json:"eventType"`
	Result         string    `json:"result"`
	DeliveryMode   *string   `json:"deliveryMode"`
	Field          *string   `json:"field"`
	Purpose        *string   `json:"purpose"`
	Meta           EntryMeta `json:"meta"`
	IPAddress      *string   `json:"ipAddress"`
	OccurredAt     string    `json:"occurredAt"`
}

// EntryMeta is the part of a row's particulars that its agent may see.
type EntryMeta struct {
	RunID      string    `json:"runId,omitempty"`
	CallID     string    `json:"callId,omitempty"`
	MountID    string    `json:"mountId,omitempty"`
	Grant      string    `json:"grant,omitempty"`
	Plugin     string    `json:"plugin,omitempty"`
	Level      string    `json:"level,omitempty"`
	Argv       []string  `json:"argv,omitempty"`
	Cwd        string    `json:"cwd,omitempty"`
	Host       string    `json:"host,omitempty"`
	Action     string    `json:"action,omitempty"` // such as "GET /user"
	Status     RunStatus `json:"status,omitempty"`
	ExitCode   *int      `json:"exitCode,omitempty"`
	DurationMs int64     `json:"durationMs,omitempty"`
	Code       Code      `json:"code,omitempty"`
	Reason     string    `json:"reason,omitempty"`
}

// Grants is the result of list_grants.
type Grants struct {
	Agent     string   `json:"agent"`
	Workspace string   `json:"workspace,omitempty"`
	Grants    []Grant  `json:"grants"`
	Plugins   []Plugin `json:"plugins,omitempty"`
	Notes     []string `json:"notes,omitempty"`
}

// Grant tells an agent what one grant lets it do.
type Grant struct {
	Name           string            `json:"name"`
	Level          string            `json:"level"`
	Item           string            `json:"item,omitempty"`
	Profile        string            `json:"profile,omitempty"`
	Description    string            `json:"description,omitempty"`
	Usable         bool              `json:"usable"`
	Reason         string            `json:"reason,omitempty"` // why it is not usable
	Delivery       []string          `json:"delivery"`
	Env            string            `json:"env,omitempty"`
	Field          string            `json:"field,omitempty"`
	Commands       [][]string        `json:"commands,omitempty"`
	Params         map[string]string `json:"params,omitempty"`
	Stdin          bool              `json:"stdin"`
	PassEnv        []string          `json:"passEnv,omitempty"`
	HTTP           []string          `json:"http,omitempty"`
	Deny           []string          `json:"deny,omitempty"`
	Public         []string          `json:"public,omitempty"`
	Connect        []string          `json:"connect,omitempty"`
	SSH            *SSH              `json:"ssh,omitempty"`
	AWS            *AWS              `json:"aws,omitempty"`
	Postgres       *Postgres         `json:"postgres,omitempty"`
	Headers        []string          `json:"headers,omitempty"` // where the stand-in is swapped
	Query          []string          `json:"query,omitempty"`
	Workspace      string            `json:"workspace"`
	Keep           []string          `json:"keep,omitempty"`
	Output         bool              `json:"output"`
	Expires        string            `json:"expires,omitempty"`
	UsesLeft       *int              `json:"usesLeft,omitempty"`
	Rate           string            `json:"rate"`
	TimeoutSeconds float64           `json:"timeoutSeconds"`
}
