package cli

import (
	"errors"
	"io/fs"
	"os"

	"abadge-sandbox/internal/policy"
)

// checkKnownHosts warns of a host that g's runs could not log in to.
func (e examined) checkKnownHosts(g *policy.Grant) policy.Problems {
	if g.SSH == nil {
		return nil
	}
	file, err := os.ReadFile(e.Sources[g.KnownHosts].Path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		err = errors.New("there is no such file")
	case err != nil: // This command may have given up root; the launcher has not.
		return nil
	default:
		err = g.SSH.CheckKnownHosts(file)
	}
	if err == nil {
		return nil
	}
	return policy.Problems{e.Problem(policy.Key{"grant", g.Name, "ssh", "known_hosts"}, "%v", err)}
}
