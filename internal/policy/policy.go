// Package policy parses the operator's policy, checks it and decides calls by
// it. It does no I/O: package policyfs reads the files and looks at the host.
package policy

import (
	"fmt"
	"strings"
	"time"

	"abadge-sandbox/internal/account"
	"abadge-sandbox/internal/item"
	"abadge-sandbox/internal/pattern"
	"abadge-sandbox/internal/policy/upstream"
)

// File is one file of a policy.
type File struct {
	Path string
	Data []byte
}

// Policy is a checked policy. After Bind it does not change.
type Policy struct {
	Agents map[string]*Agent
	Grants map[string]*Grant
	// Items are the items that the policy defines, by id.
	Items   map[string]*Item
	Plugins map[string]*Plugin
	Vault   *Vault // nil if there is no such table
	// Sources are the host files that the keeper may have the launcher open,
	// by the dotted key that names each.
	Sources  map[string]Source
	Network  Network
	Warnings Problems

	byUID  map[int]*Agent
	places map[string]Place
}

// Source is a host file that the policy names.
type Source struct {
	Path string
	Place
	Public bool // no secret, so sandboxes may see it
}

// Agent is one account that may call.
type Agent struct {
	Name      string
	User      string
	Workspace string
	Read      []string
	Path      []string
	Grants    []*Grant // least exposing first, then by name
	Facts

	byTarget map[item.Ref][]*Grant // a Ref with only Profile set stands for the profile
	links    map[string]string
}

// Facts are what the host says of an agent.
type Facts struct {
	account.ID
	RealWorkspace string // with symbolic links resolved
}

// Host is what the policy's meaning depends on outside its text.
type Host struct {
	Agents map[string]Facts
	Links  map[string]string // system directories that are links, as "/bin" to "/usr/bin"
}

// Bind ties p to a host.
func (p *Policy) Bind(host Host) {
	p.byUID = map[int]*Agent{}
	for name, a := range p.Agents {
		a.Facts, a.links = host.Agents[name], host.Links
		p.byUID[a.UID] = a
	}
}

// AgentOf returns the agent that runs as uid, or nil.
func (p *Policy) AgentOf(uid int) *Agent { return p.byUID[uid] }

// Item is an item whose value lives outside the store.
type Item struct {
	item.Ref
	Env         string // a variable of the daemon's
	File        string // a key of Policy.Sources
	Vault       *upstream.Location
	Fingerprint string // changes with the definition
}

// Level says how far a grant exposes its value. Less exposing sorts first.
type Level int

// The levels, in order.
const (
	Brokered Level = iota
	Pinned
	Open
)

var levelNames = []string{"brokered", "pinned", "open"}

func (l Level) String() string { return levelNames[l] }

// Workspace says how a run sees its agent's workspace. Less access sorts first.
type Workspace int

// The workspace modes, in order.
const (
	NoWorkspace Workspace = iota
	Scratch
	Write
)

var workspaceNames = []string{"none", "scratch", "write"}

func (w Workspace) String() string { return workspaceNames[w] }

// The ways to deliver a value.
const (
	ByEnv  = "env"
	ByFile = "file"
)

// Grant lets one agent use one item, or the items of one profile.
type Grant struct {
	Name        string
	Level       Level
	Agent       *Agent
	Target      item.Ref // only Profile is set for a whole profile
	Description string
	Delivery    []string
	Env, Field  string
	Commands    []Command // none means any
	Params      map[string]string
	Stdin       bool
	SetEnv      map[string]string
	PassEnv     []string
	Files       map[string]string // by absolute path in the sandbox
	Keep        []string
	Output      bool
	Expires     time.Time
	MaxUses     int
	Rate        Rate
	Timeout     time.Duration
	Confinement
	Reach
	Protocol
	// Fingerprint changes with anything that bears on a run in progress, and
	// such a change ends the run.
	Fingerprint string
}

// Command is one pattern of a grant.
type Command struct {
	Words []string // as written; the first is the program
	args  *pattern.Pattern
}

// Confinement is what decides how a sandbox is built.
type Confinement struct {
	Workspace   Workspace
	Keeps       bool
	Memory      int64
	MemoryIsSet bool // by the operator, who then gets that cap or a refusal
	Pids        int
	Scratch     int64
}

// Confine returns the confinement that every one of grants allows.
func Confine(grants []*Grant) Confinement {
	c := grants[0].Confinement
	for _, g := range grants[1:] {
		c = Confinement{
			Workspace:   min(c.Workspace, g.Workspace),
			Keeps:       c.Keeps && g.Keeps,
			Memory:      min(c.Memory, g.Memory),
			MemoryIsSet: c.MemoryIsSet || g.MemoryIsSet,
			Pids:        min(c.Pids, g.Pids),
			Scratch:     min(c.Scratch, g.Scratch),
		}
	}
	return c
}

// Rate allows Count calls in a burst, and as many again each Per.
type Rate struct {
	Count int
	Per   time.Duration
	Text  string
}

// Place is a line of a policy file.
type Place struct {
	File string `json:"file"`
	Line int    `json:"line"`
}

// Problem is an error or a warning about a place.
type Problem struct {
	Place
	Message string `json:"message"`
}

func (p Problem) String() string {
	if p.Line == 0 {
		return p.File + ": " + p.Message
	}
	return fmt.Sprintf("%s:%d: %s", p.File, p.Line, p.Message)
}

// Problems is an error with one line for each.
type Problems []Problem

func (ps Problems) Error() string {
	lines := make([]string, len(ps))
	for i, p := range ps {
		lines[i] = p.String()
	}
	return strings.Join(lines, "\n")
}

// Key is the path to a value, such as {"grant", "deploy", "env"}.
type Key []string

func (k Key) String() string { return strings.Join(k, ".") }

// With returns the key of something inside k.
func (k Key) With(more ...string) Key { return append(k[:len(k):len(k)], more...) }

func (k Key) index() string { return strings.Join(k, "\x00") }

// Place returns where key, or else the nearest table around it, is written.
func (p *Policy) Place(key Key) Place {
	for len(key) > 0 && p.places[key.index()].File == "" {
		key = key[:len(key)-1]
	}
	return p.places[key.index()]
}

// Problem describes key at its place. The message must not repeat a value from
// the file that failed its check: it may be a misplaced credential.
func (p *Policy) Problem(key Key, format string, args ...any) Problem {
	return Problem{p.Place(key), key.String() + ": " + fmt.Sprintf(format, args...)}
}

// Paths inside every sandbox.
const (
	Home        = "/home/sandbox"
	SecretsDir  = "/run/secrets"
	DefaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
)

// SystemDirs are shown read-only in every sandbox.
var SystemDirs = []string{"/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"}

// Within reports whether the clean path is dir or lies beneath it.
func Within(path, dir string) bool {
	rest, ok := strings.CutPrefix(path, dir)
	return ok && dir != "" && (rest == "" || rest[0] == '/' || dir == "/")
}
