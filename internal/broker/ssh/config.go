package ssh

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"abadge-sandbox/internal/broker"
	"abadge-sandbox/internal/pattern"
)

// Config is a grant's ssh table.
type Config struct {
	Hosts      []string   `toml:"hosts"`
	KnownHosts string     `toml:"known_hosts"`
	Commands   [][]string `toml:"commands"`
}

// Rules are a checked Config.
type Rules struct {
	Config
	accounts []account
	commands []*pattern.Pattern // none: any command, a shell and subsystems
}

type account struct{ user, dest string }

// Compile checks c. Its commands may use params.
func (c Config) Compile(params pattern.Params) (*Rules, error) {
	r := Rules{Config: c}
	if len(c.Hosts) == 0 {
		return nil, errors.New(`hosts: want at least one "user@host:port"`)
	}
	for i, text := range c.Hosts {
		a, err := parseAccount(text)
		if err != nil {
			return nil, fmt.Errorf("hosts: entry %d: %w", i+1, err)
		}
		r.accounts = append(r.accounts, a)
	}
	if c.KnownHosts == "" {
		return nil, errors.New("known_hosts: want the path of a file that holds the hosts' keys")
	}
	if c.Commands != nil && len(c.Commands) == 0 {
		return nil, errors.New("commands: want at least one, or leave the key out to allow any")
	}
	for i, words := range c.Commands {
		if len(words) == 0 || !broker.Only(words[0], bare) {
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

func parseAccount(text string) (account, error) {
	// The last @, because directory services have names like ops@corp.example.
	at := strings.LastIndexByte(text, '@')
	if at < 0 || !broker.Only(text[:at], "-._@+") || text[0] == '-' {
		return account{}, errors.New(`want "user@host:port"`)
	}
	dest, err := broker.ParseDest(text[at+1:], "22")
	return account{text[:at], dest}, err
}

// Destinations returns each host:port once.
func (r *Rules) Destinations() []string {
	var dests []string
	for _, a := range r.accounts {
		dests = append(dests, a.dest)
	}
	slices.Sort(dests)
	return slices.Compact(dests)
}

// Uses reports whether a command has the parameter name.
func (r *Rules) Uses(name string) bool {
	return slices.ContainsFunc(r.commands, func(p *pattern.Pattern) bool { return p.Uses(name) })
}

func (r *Rules) restricted() bool { return len(r.commands) > 0 }
