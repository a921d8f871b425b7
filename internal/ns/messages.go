// Package ns builds sandboxes. It holds two of the daemon's processes, the
// launcher and each sandbox's init, and the keeper's handles on them.
//
// This file lists every message between the three. Anything unknown, early or
// repeated ends the conversation, and with it the daemon or the sandbox.
package ns

import (
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/policyfs"
)

// Config is the first message to the launcher. It is sent by the process that
// started it, before that process gives up root or reads any untrusted byte.
type Config struct {
	Policy policyfs.Setup
	// Pool keeps sandboxes ready, and proves at the start that one can be made.
	Pool bool

	// Start fills in the rest. The cgroups' directories come as files.
	Privileged bool
	CgroupV2   bool
	CgroupName string
}

// Features is the launcher's answer to Config.
type Features struct {
	Cgroups bool // else memory and processes are capped by rlimits
	NoSwap  bool // a sandbox's files are kept out of swap
}

// A request goes from keeper to launcher, and has one field set beside Seq. It
// names entries of the policy, which the launcher reads for itself, and never a
// path: a keeper that is taken over gains nothing of root's.
type request struct {
	Seq uint64
	// Load has the policy read again. The reply has a Snapshot or Problems, and
	// a watch as its file unless it is Unwatched.
	Load bool `json:",omitempty"`
	// Open names an entry of Policy.Sources. The reply has it as its file.
	Open string `json:",omitempty"`
	// Claim asks for a sandbox that all these grants allow. The reply has its
	// id, and the link to its init as its file.
	Claim []GrantRef `json:",omitempty"`
	// Kill ends a claimed sandbox. The reply comes when none of it is left.
	Kill uint64 `json:",omitempty"`
}

// GrantRef names a grant as it was when the keeper admitted a call.
type GrantRef struct{ Name, Fingerprint string }

type reply struct {
	Seq       uint64
	Error     *Error             `json:",omitempty"`
	Features  *Features          `json:",omitempty"`
	Snapshot  *policyfs.Snapshot `json:",omitempty"`
	Problems  policy.Problems    `json:",omitempty"`
	Unwatched bool               `json:",omitempty"`
	Sandbox   uint64             `json:",omitempty"`
}

// Limits on the size of a message, by who receives it.
const (
	toLauncherLimit = 2 * policy.MaxFileSize
	fromLauncher    = 2 * policyfs.MaxTotal
	toInitLimit     = 128 << 20
	fromInitLimit   = 4096
)

// setup is the launcher's one message to init. Its files are the sandbox's
// tmpfs and, if files are kept, the real workspace. Init answers with a report
// that it is Ready, and then the link passes to the keeper.
type setup struct {
	Filter    []byte
	MaxMemory uint64 // as rlimits, if not zero
	MaxPids   uint64
	MaxKept   int64
}

// An order goes from keeper to init: Prepare, Start, then any number of Unlink.
// Until Start, nothing but init runs in the sandbox.
type order struct {
	Prepare *Command `json:",omitempty"`
	Start   bool     `json:",omitempty"`
	Unlink  string   `json:",omitempty"`
}

// Command is what a sandbox runs. This is the only message that holds values.
type Command struct {
	Argv   []string
	Dir    string
	Env    [][]byte // each NAME=value
	Files  []File
	Listen []Address
	Stdin  bool // a pipe, in place of /dev/null
	// Keep has sets of globs. After exit 0, the files that the command wrote and
	// that match one glob of each set are copied to the real workspace, unless
	// any of them holds one of Withhold.
	Keep     [][]string
	Withhold [][]byte
}

// File is written before the command starts, 0600 in 0700 directories.
type File struct {
	Path   string
	Data   []byte
	Append bool
}

// Address is where init listens on the sandbox's loopback, for the keeper.
type Address struct {
	Network string // "tcp" or "udp"
	Address string // an IPv4 address and port
}

// A report goes from init to the launcher (Ready), then to the keeper: Started,
// with stdout, stderr, stdin if asked for and the listeners as files; then Exit.
// If the command cannot start, Exit comes alone.
type report struct {
	Ready   bool   `json:",omitempty"`
	Started bool   `json:",omitempty"`
	Exit    *Exit  `json:",omitempty"`
	Error   string `json:",omitempty"` // in place of Ready, so before any value arrives
}

// Exit is how a command ended. By then it has left no process behind.
type Exit struct {
	Code    int
	Trouble Trouble
}

// Trouble is a closed list, so that no text of a sandbox's reaches an agent.
type Trouble int

// The kinds of trouble.
const (
	NoTrouble Trouble = iota
	NoProgram
	CannotExecute
	NoDirectory
	ArgumentsTooLong
	CannotPrepare
	KeepWithheld
	KeepFailed
)

// Error is a failure of the launcher's.
type Error struct {
	// Public says what is wrong and names the cure. An agent may read it.
	Public string
	// Detail may hold paths, and is for the operator.
	Detail string
	// Changed means that a grant was no longer as the request named it.
	Changed bool
}

func (e *Error) Error() string {
	if e.Detail == "" {
		return e.Public
	}
	return e.Public + " (" + e.Detail + ")"
}
