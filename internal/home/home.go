// Package home says where the policy, the state and the socket are.
package home

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
)

const name, socket = "abadge-sandbox", "daemon.sock"

// Layout is one installation's places.
type Layout struct {
	Policy string // the directory of policy.toml and policy.d
	State  string
	Socket string
}

// System is root's layout.
var System = Layout{"/etc/" + name, "/var/lib/" + name, "/run/" + name + "/" + socket}

// Find returns the layout inside dir or, if that is empty, this account's own.
func Find(dir string) (Layout, error) {
	if dir != "" {
		dir, err := filepath.Abs(dir)
		return Layout{dir, filepath.Join(dir, "state"), filepath.Join(dir, socket)}, err
	}
	if os.Geteuid() == 0 {
		return System, nil
	}
	l := Layout{Policy: xdg("XDG_CONFIG_HOME", ".config"), State: xdg("XDG_STATE_HOME", ".local/state")}
	if !filepath.IsAbs(l.Policy) || !filepath.IsAbs(l.State) {
		return l, errors.New("HOME is not set; pass --home")
	}
	l.Socket = filepath.Join(l.State, socket)
	if run := os.Getenv("XDG_RUNTIME_DIR"); filepath.IsAbs(run) {
		l.Socket = filepath.Join(run, name, socket)
	}
	return l, nil
}

func xdg(variable, fallback string) string {
	if dir := os.Getenv(variable); filepath.IsAbs(dir) {
		return filepath.Join(dir, name)
	}
	return filepath.Join(os.Getenv("HOME"), fallback, name)
}

// Sockets lists where a client looks for the daemon, in order.
func Sockets(dir string) []string {
	own, err := Find(dir)
	if dir != "" {
		return []string{own.Socket}
	}
	// MCP clients start their servers with few variables, so the daemon may have
	// had XDG_RUNTIME_DIR where this process has not, or the other way round.
	usual := fmt.Sprintf("/run/user/%d/%s/%s", os.Geteuid(), name, socket)
	if err != nil {
		return []string{System.Socket, usual}
	}
	return slices.Compact([]string{System.Socket, own.Socket, usual, filepath.Join(own.State, socket)})
}
