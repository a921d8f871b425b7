package doctor

import (
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"abadge-sandbox/internal/account"
	"abadge-sandbox/internal/home"
	"abadge-sandbox/internal/keeper"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/policyfs"
	"abadge-sandbox/internal/version"
	"abadge-sandbox/internal/wire"
)

// Examine makes every check on the installation at l, whose daemon is behind client.
func Examine(ctx context.Context, l home.Layout, client *wire.Client) []Finding {
	short, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	status, err := wire.Call[wire.Status](short, client, wire.OpStatus, wire.None{}, nil)
	if err == nil && status.Load == nil {
		// The daemon tells its load only to the store's owner.
		return []Finding{{"daemon", "", Fail, "serves, but belongs to another account, so nothing was checked", cureRunAsRoot}}
	}
	findings := slices.Concat(checkSandbox(), checkDaemon(status, err))
	if _, err := os.Stat(l.State); err != nil {
		return append(findings, Finding{"files", "", Fail, "there is no store in " + l.State,
			"run 'sudo abadge-sandbox host setup', or 'abadge-sandbox init' for single-user mode"})
	}
	setup := keeper.Setup(l)
	findings = append(findings, checkFiles(l, setup)...)
	p, _, err := policyfs.Load(setup, nil)
	if problems, ok := errors.AsType[policy.Problems](err); ok {
		for _, problem := range problems {
			findings = append(findings, Finding{"policy", "", Fail, problem.String(),
				"mend it; until then every call is refused, and agents and grants are not checked"})
		}
		return findings
	}
	for _, name := range slices.Sorted(maps.Keys(p.Agents)) {
		findings = append(findings, checkAgent(ctx, p.Agents[name])...)
	}
	return append(findings, checkGrants(p)...)
}

func checkDaemon(s wire.Status, err error) []Finding {
	c := check{name: "daemon"}
	if err != nil {
		c.add(Fail, "run 'systemctl enable --now abadge-sandbox' or 'abadge-sandbox daemon'; if it stops, its log says why", "does not answer, so its caps are not checked")
		return c.findings
	}
	if s.Version != version.Version {
		c.add(Warn, "restart it", "runs version %s, and this is %s", s.Version, version.Version)
	}
	if s.Locked {
		c.add(Warn, "run 'abadge-sandbox unlock'", "is locked, and refuses every use")
	}
	if slices.Contains(s.Warnings, keeper.SingleUserWarning) {
		c.add(Warn, "for an agent with a shell, run 'sudo abadge-sandbox host setup'", "%s", keeper.SingleUserWarning)
	}
	caps := check{name: "cgroups"}
	if s.Caps != "cgroups" {
		caps.add(Warn, "run the packaged service, or 'systemd-run --user --scope -p Delegate=yes abadge-sandbox daemon'",
			"none is delegated to the daemon: memory is capped for each process rather than each run, and secret files may be swapped out")
	}
	return append(c.orOK("serves in %s mode", s.Mode), caps.orOK("cap each sandbox's memory and processes, and keep it out of swap")...)
}

func checkAgent(ctx context.Context, agent *policy.Agent) []Finding {
	findings := checkWorkspace(agent)
	if !account.Privileged() {
		// The agent is the daemon's own account, as checkDaemon has said.
		return findings
	}
	a, err := LookupAccount(agent.UID)
	if err != nil {
		return append(findings, Finding{"account", agent.User, Fail, err.Error(), "see why 'id " + agent.User + "' fails"})
	}
	findings = slices.Concat(findings, CheckAccount(a), checkSudo(ctx, a), checkBinary(a))
	if slices.ContainsFunc(agent.Grants, func(g *policy.Grant) bool { return g.Level != policy.Brokered }) {
		findings = append(findings, checkProc(os.DirFS("/proc"), a)...)
	}
	return findings
}

func checkGrants(p *policy.Policy) (findings []Finding) {
	for _, name := range slices.Sorted(maps.Keys(p.Grants)) {
		g, c := p.Grants[name], check{name: "grant", subject: name}
		if g.Level == policy.Open {
			c.add(Warn, "make it brokered (see 'abadge-sandbox grant presets') or pinned", "is open: a model that sets out to read the value can")
		}
		if strings.TrimSpace(g.Description) == "" {
			c.add(Warn, "add a description that says what it is for", "has no description, so the model and a reviewer must guess")
		}
		if g.AWS != nil && g.AWS.RoleARN == "" {
			c.add(Warn, "set role_arn and session_policy, and let the key do nothing but assume that role",
				"signs with a long-lived AWS key and no role, so the agent has all of the key's rights in its services")
		}
		findings = append(findings, c.findings...)
	}
	if len(findings) == 0 {
		return []Finding{{Check: "policy", Status: OK, Detail: "valid, and no grant calls for a warning"}}
	}
	return findings
}
