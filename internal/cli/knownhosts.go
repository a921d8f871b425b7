package cli

import (
	"os"

	"abadge-sandbox/internal/broker/ssh"
	"abadge-sandbox/internal/policy"
)

// checkKnownHosts warns of a host that g's runs could not log in to.
func (e examined) checkKnownHosts(g *policy.Grant) policy.Problems {
	if g.SSH == nil {
		return nil
	}
	file, err := os.ReadFile(e.Sources[g.KnownHosts].Path)
	// A missing file has its own warning, and the launcher may read what this command cannot.
	if err == nil {
		if err := ssh.CheckKnownHosts(g.SSH, file); err != nil {
			return policy.Problems{e.Problem(policy.Key{"grant", g.Name, "ssh", "known_hosts"}, "%v", err)}
		}
	}
	return nil
}
