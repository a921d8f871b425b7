package wire

import (
	"encoding/json"
	"fmt"
)

// Code says which kind of decision refused a call.
type Code string

// The codes are part of the public contract.
const (
	ValidationError   Code = "VALIDATION_ERROR"
	Unauthorized      Code = "UNAUTHORIZED"
	ItemNotFound      Code = "ITEM_NOT_FOUND"
	FieldNotFound     Code = "FIELD_NOT_FOUND"
	MultiFieldItem    Code = "MULTI_FIELD_ITEM"
	MountNotFound     Code = "MOUNT_NOT_FOUND"
	RunNotFound       Code = "RUN_NOT_FOUND"
	PermissionDenied  Code = "PERMISSION_DENIED"
	PermissionExpired Code = "PERMISSION_EXPIRED"
	CommandDenied     Code = "COMMAND_DENIED"
	RateLimited       Code = "RATE_LIMITED"
	Conflict          Code = "CONFLICT"
	PolicyInvalid     Code = "POLICY_INVALID"
	StoreLocked       Code = "STORE_LOCKED"
	SourceUnavailable Code = "SOURCE_UNAVAILABLE"
	IntegrityError    Code = "INTEGRITY_ERROR"
	OutcomeUnknown    Code = "OUTCOME_UNKNOWN"
	SchemaChanged     Code = "SCHEMA_CHANGED"
)

// Error is a decision, or with no Code a fault. The agent reads it, so it holds
// no value, no value's length and no path of the daemon's.
type Error struct {
	Message string    `json:"error"`
	Code    Code      `json:"code"`
	Hint    string    `json:"hint"`
	Meta    ErrorMeta `json:"meta"`
}

// ErrorMeta repeats for programs what the message says.
type ErrorMeta struct {
	Grant             string   `json:"grant,omitempty"`
	Fields            []string `json:"availableFields,omitempty"`
	RunID             string   `json:"runId,omitempty"`
	RetryAfterSeconds int      `json:"retryAfterSeconds,omitempty"`
}

// Refuse makes a decision.
func Refuse(code Code, format string, args ...any) *Error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

// Fault reports trouble that is no decision about the call.
func Fault(message string) *Error { return &Error{Message: message} }

// Invalid refuses a call for the form of its arguments.
func Invalid(format string, args ...any) *Error {
	return Refuse(ValidationError, format, args...).WithHint("correct the arguments and call again")
}

// TooLarge refuses a request past MaxRequest.
func TooLarge() *Error { return Invalid("the request is larger than the limit of 2 MiB") }

// Lost reports a call that may or may not have had its effect.
func Lost() *Error {
	return Refuse(OutcomeUnknown, "the daemon was lost during the call, so its outcome is unknown").WithHint(LostHint)
}

// LostHint goes with every unknown outcome.
const LostHint = "it may have run in whole or in part; check its effect before you try again"

// WithHint sets what to do instead.
func (e *Error) WithHint(format string, args ...any) *Error {
	e.Hint = fmt.Sprintf(format, args...)
	return e
}

// WithGrant sets the grant that refused.
func (e *Error) WithGrant(name string) *Error {
	e.Meta.Grant = name
	return e
}

func (e *Error) Error() string { return e.Message }

// MarshalJSON gives a fault its message alone.
func (e *Error) MarshalJSON() ([]byte, error) {
	if e.Code == "" {
		return json.Marshal(map[string]string{"error": e.Message})
	}
	type decision Error
	return json.Marshal((*decision)(e))
}
