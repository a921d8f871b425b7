package protocol

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"abadge-sandbox/internal/pattern"
)

// Bare is the punctuation that no shell treats specially.
const Bare = "-_./:,+@"

// SSHConfig is a grant's ssh table.
type SSHConfig struct {
	Hosts      []string   `toml:"hosts"`
	KnownHosts string     `toml:"known_hosts"`
	Commands   [][]string `toml:"commands"`
}

// SSH is a checked SSHConfig.
type SSH struct {
	SSHConfig
	Accounts []Account
	commands []*pattern.Pattern // none: any command, a shell and subsystems
}

// An Account is a user at a host:port.
type Account struct{ User, Dest string }

// Compile checks c. Its commands may use params.
func (c SSHConfig) Compile(params pattern.Params) (*SSH, error) {
	r := SSH{SSHConfig: c}
	if len(c.Hosts) == 0 {
		return nil, errors.New(`hosts: want at least one "user@host:port"`)
	}
	for i, text := range c.Hosts {
		a, err := parseAccount(text)
		if err != nil {
			return nil, fmt.Errorf("hosts: entry %d: %w", i+1, err)
		}
		r.Accounts = append(r.Accounts, a)
	}
	if c.KnownHosts == "" {
		return nil, errors.New("known_hosts: want the path of a file that holds the hosts' keys")
	}
	if c.Commands != nil && len(c.Commands) == 0 {
		return nil, errors.New("commands: want at least one, or leave the key out to allow any")
	}
	for i, words := range c.Commands {
		if len(words) == 0 || !Only(words[0], Bare) {
			return nil, fmt.Errorf("commands: entry %d: want a fixed program, then one word for each argument", i+1)
		}
		p, err := pattern.Compile(words, params)
		if err != nil {
			return nil, fmt.Errorf("commands: entry %d: %w", i+1, err)
		}
		r.commands = append(r.commands, p)
	}
	return &r, nil
}

func parseAccount(text string) (Account, error) {
	// The last @, because directory services have names like ops@corp.example.
	at := strings.LastIndexByte(text, '@')
	if at < 0 || !Only(text[:at], "-._@+") || text[0] == '-' {
		return Account{}, errors.New(`want "user@host:port"`)
	}
	dest, err := ParseDest(text[at+1:], "22")
	return Account{text[:at], dest}, err
}

// Destinations returns each host:port once.
func (r *SSH) Destinations() []string {
	var dests []string
	for _, a := range r.Accounts {
		dests = append(dests, a.Dest)
	}
	slices.Sort(dests)
	return slices.Compact(dests)
}

// Uses reports whether a command has the parameter name.
func (r *SSH) Uses(name string) bool {
	return slices.ContainsFunc(r.commands, func(p *pattern.Pattern) bool { return p.Uses(name) })
}

// Restricted reports whether only the listed commands may run.
func (r *SSH) Restricted() bool { return len(r.commands) > 0 }

// Lists reports whether args is one of the listed commands.
func (r *SSH) Lists(args []string) bool {
	return slices.ContainsFunc(r.commands, func(p *pattern.Pattern) bool { return p.Match(args) })
}
