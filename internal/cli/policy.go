package cli

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"abadge-sandbox/internal/item"
	"abadge-sandbox/internal/pattern"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/policyfs"
	"abadge-sandbox/internal/safetext"
	"abadge-sandbox/internal/store"
	"abadge-sandbox/internal/wire"
)

func (a *app) policyCommand() *cobra.Command {
	return group("policy", "Check the policy, and ask what it allows", a.policyCheckCommand(), a.policyExplainCommand())
}

// examined is a policy with the state that decisions also depend on.
type examined struct {
	*policy.Policy
	admin *admin // nil where there is no store
}

// examine calls do with the daemon's policy, or with file as --policy reads it.
func (a *app) examine(file string, do func(examined) error) error {
	if file != "" {
		setup, err := privateSetup(file)
		if err != nil {
			return err
		}
		p, _, err := policyfs.Load(setup, nil)
		if err != nil {
			return err
		}
		return do(examined{Policy: p})
	}
	p, err := a.loadPolicy()
	if err != nil {
		return err
	}
	err = a.withAdmin(func(ad *admin) error { return do(examined{p, ad}) })
	if errors.Is(err, store.ErrNoStore) {
		return do(examined{Policy: p})
	}
	return err
}

func (e examined) usage() policy.Usage {
	return policy.Usage{Now: time.Now(), Uses: func(g *policy.Grant) int {
		if e.admin == nil {
			return 0
		}
		count, err := e.admin.log.Uses(g.Name)
		if err != nil {
			return g.MaxUses
		}
		return count
	}}
}

// stored completes ref from the store.
func (e examined) stored(ref item.Ref) (item.Ref, bool) {
	if e.admin != nil {
		if info, err := e.admin.store.Find(ref); err == nil {
			return info.Ref, true
		}
	}
	return ref, false
}

func (e examined) find(ref item.Ref) (item.Ref, bool) {
	if it := e.Items[cmp.Or(ref.ID, item.ManagedID(ref))]; it != nil {
		return it.Ref, true
	}
	return e.stored(ref)
}

type checkedGrant struct {
	Name      string `json:"name"`
	Level     string `json:"level"`
	Agent     string `json:"agent"`
	Item      string `json:"item,omitempty"`
	Profile   string `json:"profile,omitempty"`
	Workspace string `json:"workspace"`
	Output    bool   `json:"output"`
}

type checkReport struct {
	Valid    bool            `json:"valid"`
	Errors   policy.Problems `json:"errors"`
	Warnings policy.Problems `json:"warnings"`
	Grants   []checkedGrant  `json:"grants"`
	Plugins  []checkedPlugin `json:"plugins,omitempty"`
}

func (a *app) policyCheckCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "check", Short: "Find errors, and show what each grant exposes", Args: arguments()}
	asJSON := jsonFlag(cmd)
	file := cmd.Flags().String("policy", "", "check `FILE` as run --policy would read it")
	cmd.RunE = func(*cobra.Command, []string) error {
		r := checkReport{Errors: policy.Problems{}, Warnings: policy.Problems{}, Grants: []checkedGrant{}}
		err := a.examine(*file, r.fill)
		if problems, ok := errors.AsType[policy.Problems](err); ok && *asJSON {
			r.Errors = problems
			return errors.Join(printJSON(r), exitStatus(1))
		} else if err != nil {
			return err
		}
		if r.Valid = true; *asJSON {
			return printJSON(r)
		}
		for _, warning := range r.Warnings {
			say("warning", warning.String())
		}
		if len(r.Grants) == 0 && len(r.Plugins) > 0 {
			return printTable(pluginRows(r.Plugins))
		} else if len(r.Grants) == 0 {
			fmt.Println("The policy is valid, and grants nothing.")
			return nil
		}
		rows := [][]string{{"GRANT", "LEVEL", "AGENT", "ITEM", "WORKSPACE", "OUTPUT"}}
		for _, g := range r.Grants {
			rows = append(rows, []string{g.Name, g.Level, g.Agent, cmp.Or(g.Item, g.Profile+"/*"), g.Workspace, yesNo(g.Output)})
		}
		if err := printTable(rows); err != nil || len(r.Plugins) == 0 {
			return err
		}
		fmt.Println()
		return printTable(pluginRows(r.Plugins))
	}
	return cmd
}

func yesNo(is bool) string {
	if is {
		return "yes"
	}
	return "no"
}

func (r *checkReport) fill(e examined) error {
	for _, it := range e.Items {
		if _, clash := e.stored(it.Ref); clash {
			return policy.Problems{e.Problem(policy.Key{"item", it.String()}, "the store has an item with this label too; remove one")}
		}
	}
	r.Warnings = append(r.Warnings, e.Warnings...)
	for _, name := range slices.Sorted(maps.Keys(e.Grants)) {
		g, key := e.Grants[name], policy.Key{"grant", name}
		entry := checkedGrant{Name: name, Level: g.Level.String(), Agent: g.Agent.Name, Item: g.Target.String(), Workspace: g.Workspace.String(), Output: g.Output}
		if entry.Item == "" {
			entry.Profile = g.Target.Profile
		} else if _, ok := e.find(g.Target); !ok {
			r.Warnings = append(r.Warnings, e.Problem(key.With("item"), "there is no such item"))
		}
		if err := g.Lapsed(e.usage()); err != nil {
			r.Warnings = append(r.Warnings, e.Problem(key, "%v", err))
		}
		r.Warnings = append(r.Warnings, e.checkKnownHosts(g)...)
		r.Grants = append(r.Grants, entry)
	}
	r.fillPlugins(e)
	return nil
}

func (a *app) policyExplainCommand() *cobra.Command {
	var secrets secretFlags
	cmd := &cobra.Command{
		Use: "explain --agent NAME --item REF -- COMMAND [ARG…]", Args: wantCommand,
		Short: "Say which grant admits a call, or why none does; runs nothing",
	}
	secrets.add(cmd)
	agent := cmd.Flags().String("agent", "", "the agent's `NAME`, unless there is only one")
	stdin := cmd.Flags().Bool("stdin", false, "the call has standard input")
	file := cmd.Flags().String("policy", "", "ask `FILE` as run --policy would read it")
	cmd.RunE = func(_ *cobra.Command, argv []string) error {
		return a.examine(*file, func(e examined) error {
			names := slices.Sorted(maps.Keys(e.Agents))
			if *agent == "" && len(names) == 1 {
				*agent = names[0]
			}
			if e.Agents[*agent] == nil {
				return withHint(errors.New("--agent: the policy has no such agent"), "it has: %s", strings.Join(names, ", "))
			}
			call, err := e.call(secrets.list, argv)
			if call.Stdin = *stdin; err != nil {
				return err
			}
			return e.explain(e.Agents[*agent], call)
		})
	}
	return cmd
}

func (e examined) call(secrets []wire.Secret, argv []string) (policy.Call, error) {
	call := policy.Call{Argv: argv}
	for _, s := range secrets {
		ref, err := item.ParseRef(s.ItemID)
		if err != nil {
			return call, fmt.Errorf("--item: %w", err)
		}
		ref, exists := e.find(ref)
		if !exists {
			say("warning", fmt.Sprintf("there is no item %s", ref))
		}
		use := policy.Use{Item: ref, Field: s.Field, Env: s.EnvVarName, Delivery: s.Delivery, Grant: s.Grant}
		if slices.ContainsFunc(argv, func(arg string) bool {
			return strings.Contains(arg, pattern.Mount(ref.String())) || strings.Contains(arg, pattern.Mount(ref.Label))
		}) {
			use.Delivery, use.AsMount = policy.ByFile, use.Env == ""
		}
		call.Uses = append(call.Uses, use)
	}
	return call, nil
}

// explain asks the same functions that the gate does, grant by grant and then whole.
func (e examined) explain(agent *policy.Agent, call policy.Call) error {
	rows := [][]string{{"ITEM", "GRANT", "LEVEL", "BY ITSELF"}}
	for _, use := range call.Uses {
		for _, g := range agent.GrantsFor(use.Item) {
			verdict := "admits the call"
			use.Grant = g.Name
			if _, err := agent.Choose(use, &call, e.usage()); err != nil {
				verdict = err.Error()
			}
			rows = append(rows, []string{use.Item.String(), g.Name, g.Level.String(), verdict})
		}
	}
	if len(rows) > 1 {
		if err := printTable(rows); err != nil {
			return err
		}
		fmt.Println()
	}
	plan, err := agent.Decide(call, e.usage())
	if refusal, ok := errors.AsType[*wire.Error](err); ok {
		fmt.Printf("Refused with %s: %s\nHint: %s\n", refusal.Code, safetext.Line(refusal.Message), safetext.Line(refusal.Hint))
		return exitStatus(1)
	}
	fmt.Printf("Allowed: %s\n", safetext.Words(plan.Argv))
	for _, use := range plan.Uses {
		fmt.Printf("  %s under the %s grant %s, by %s\n", use.Item, plan.Grant(use).Level, use.Grant, strings.TrimSpace(use.Delivery+" "+use.Env))
	}
	fmt.Printf("  workspace %s, output %s, timeout %s\n", plan.Workspace, yesNo(plan.Output), plan.Timeout)
	return nil
}
