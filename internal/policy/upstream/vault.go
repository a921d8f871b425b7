// Package upstream checks the settings of the servers that the keeper itself
// logs in to: Vault and plugins. It does no I/O, so the policy needs no client.
package upstream

import (
	"errors"
	"net/netip"
	"net/url"
	"strings"
	"unicode"
)

// VaultSettings is the policy's [vault] table.
type VaultSettings struct {
	Address   string  `toml:"address"`
	Namespace string  `toml:"namespace"`
	CAFile    string  `toml:"ca_file"`
	TokenFile string  `toml:"token_file"`
	AppRole   AppRole `toml:"approle"`
	JWT       JWT     `toml:"jwt"`
}

// AppRole logs in with a role id and a secret id.
type AppRole struct {
	RoleID       string `toml:"role_id"`
	SecretIDFile string `toml:"secret_id_file"`
	Mount        string `toml:"mount"`
}

// JWT logs in with a signed token, such as a CI job's, from a file or a variable.
type JWT struct {
	Role  string `toml:"role"`
	File  string `toml:"file"`
	Env   string `toml:"env"`
	Mount string `toml:"mount"`
}

// Location names one secret of a KV version 2 engine.
type Location struct {
	Mount string `toml:"mount"`
	Path  string `toml:"path"`
}

// Check reports the first mistake in s. It does no I/O.
func (s VaultSettings) Check() error {
	u, err := url.Parse(s.Address)
	if err != nil || u.Hostname() == "" || u.User != nil || strings.ContainsAny(s.Address, "?#") {
		return errors.New("address must be a URL such as https://vault.internal:8200")
	}
	ip, _ := netip.ParseAddr(u.Hostname())
	if u.Scheme != "https" && (u.Scheme != "http" || !ip.IsLoopback()) {
		return errors.New("address must be https, or http on a loopback address such as 127.0.0.1")
	}
	methods := 0
	for _, set := range []bool{s.TokenFile != "", s.AppRole != AppRole{}, s.JWT != JWT{}} {
		if set {
			methods++
		}
	}
	switch {
	case methods != 1:
		return errors.New("exactly one of token_file, approle and jwt is required")
	case s.AppRole != AppRole{} && (s.AppRole.RoleID == "" || s.AppRole.SecretIDFile == ""):
		return errors.New("approle needs role_id and secret_id_file")
	case s.JWT != JWT{} && (s.JWT.Role == "" || (s.JWT.File == "") == (s.JWT.Env == "")):
		return errors.New("jwt needs role, and one of file and env")
	}
	for _, p := range []string{s.Namespace, s.AppRole.Mount, s.JWT.Mount} {
		if p != "" && !plainPath(p) {
			return errors.New("namespace and mount must be " + plainPathRule)
		}
	}
	return nil
}

// Check reports the first mistake in l.
func (l Location) Check() error {
	if !plainPath(l.Mount) || !plainPath(l.Path) {
		return errors.New("vault needs mount and path, each " + plainPathRule)
	}
	return nil
}

const plainPathRule = `names joined by "/", with no "." or ".." among them`

// plainPath allows slashes at either end, as Vault itself prints mounts.
func plainPath(p string) bool {
	for name := range strings.SplitSeq(strings.Trim(p, "/"), "/") {
		if name == "" || name == "." || name == ".." || strings.ContainsFunc(name, unicode.IsControl) {
			return false
		}
	}
	return true
}
