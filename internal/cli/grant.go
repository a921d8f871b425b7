package cli

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"github.com/spf13/cobra"

	"abadge-sandbox/internal/keeper"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/policyfs"
	"abadge-sandbox/policies/presets"
)

func (a *app) grantCommand() *cobra.Command {
	return group("grant", "Add ready-made grants, and remove them", a.grantAddCommand(), a.grantRemoveCommand(), presetsCommand())
}

func presetsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "presets", Short: "List the ready-made grants and their parameters", Args: arguments()}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(*cobra.Command, []string) error {
		all, err := presets.All()
		if err != nil {
			return err
		} else if *asJSON {
			return printJSON(all)
		}
		var rows [][]string
		for _, p := range all {
			rows = append(rows, []string{p.Name, p.Summary})
			for _, name := range p.ParamNames() {
				param, note := p.Params[name], "required"
				if param.Default != nil {
					note = "default: " + cmp.Or(*param.Default, "none")
				}
				rows = append(rows, []string{"  --set " + name + "=", fmt.Sprintf("  %s (%s)", param.Help, note)})
			}
		}
		return printTable(rows)
	}
	return cmd
}

type grantFlags struct {
	presets.Subject
	name   string
	set    []string
	agent  agentTable
	dryRun bool
}

type agentTable struct {
	User      string `toml:"user"`
	Workspace string `toml:"workspace,omitempty"`
}

func (a *app) grantAddCommand() *cobra.Command {
	f := &grantFlags{}
	cmd := &cobra.Command{
		Use: "add PRESET --agent NAME --item REF", Short: "Write a preset's grant to policy.d", Args: arguments("PRESET"),
		Long: "Write a preset's grant to a file of its own in policy.d. If the policy does not have\n" +
			"the agent yet, --user and --workspace define it.",
		Example: "  " + program + " grant add github-push --agent builder --item github-token --set repo=acme/app",
		RunE:    func(_ *cobra.Command, args []string) error { return a.addGrant(args[0], f) },
		ValidArgsFunction: func(*cobra.Command, []string, string) (names []string, _ cobra.ShellCompDirective) {
			all, _ := presets.All()
			for _, p := range all {
				names = append(names, p.Name+"\t"+p.Summary)
			}
			return names, cobra.ShellCompDirectiveNoFileComp
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&f.Agent, "agent", "", "the agent's `NAME` in the policy")
	flags.StringVar(&f.Item, "item", "", "the `REF` of the item that it may use")
	flags.StringArrayVar(&f.set, "set", nil, "a parameter of the preset, as `NAME=VALUE` (repeats)")
	flags.StringVar(&f.name, "name", "", "the grant's `NAME` (default: AGENT-PRESET)")
	flags.StringVar(&f.Field, "field", "", "the `FIELD` to use, if the item has several")
	flags.StringVar(&f.Expires, "expires", "", "end the grant at this `DATE` or time")
	flags.StringVar(&f.agent.User, "user", "", "for a new agent, its `ACCOUNT` (in single-user mode, your own)")
	flags.StringVar(&f.agent.Workspace, "workspace", "", "for a new agent, the `DIR` that it works in")
	flags.BoolVar(&f.dryRun, "dry-run", false, "print the grant and write nothing")
	return cmd
}

func (a *app) addGrant(preset string, f *grantFlags) error {
	if f.Agent == "" || f.Item == "" {
		return errors.New("want --agent and --item")
	}
	l, err := a.layout()
	if err != nil {
		return err
	}
	setup := keeper.Setup(l)
	current, snapshot, err := policyfs.Load(setup, nil)
	if err != nil {
		return err
	}
	name := cmp.Or(f.name, f.Agent+"-"+preset)
	if current.Grants[name] != nil {
		return withHint(fmt.Errorf("there is a grant %s already", name), "pick another --name, or first run '%s grant rm %s'", program, name)
	}
	added, err := f.agentFile(setup, current)
	if err != nil {
		return err
	}
	text, err := f.fill(preset, name, current)
	if err != nil {
		return err
	}
	added = append(added, policy.File{Path: dropIn(setup, name), Data: text})
	// This also vets the names, before either is used as a file's.
	next, _, err := policyfs.Check(setup, slices.Concat(snapshot.Files, added))
	if err != nil {
		return err
	}
	for _, file := range added {
		if f.dryRun {
			fmt.Printf("%s\n", file.Data)
		} else if err := createWhole(file); err != nil {
			return err
		} else {
			fmt.Printf("Wrote %s.\n", file.Path)
		}
	}
	return a.warnAbout(next, name)
}

func dropIn(setup policyfs.Setup, name string) string {
	return filepath.Join(setup.Dir, policyfs.DropIns, filepath.Base(name)+".toml")
}

// agentFile returns the file that defines the agent, unless the policy has it.
func (f *grantFlags) agentFile(setup policyfs.Setup, current *policy.Policy) (_ []policy.File, err error) {
	table := f.agent
	if table.Workspace != "" {
		if table.Workspace, err = filepath.Abs(table.Workspace); err != nil {
			return nil, err
		}
	}
	if known := current.Agents[f.Agent]; known != nil {
		if cmp.Or(table.User, known.User) != known.User || cmp.Or(table.Workspace, known.Workspace) != known.Workspace {
			return nil, withHint(fmt.Errorf("the agent %s has another user or workspace", known.Name),
				"leave --user and --workspace out, or edit %s", current.Place(policy.Key{"agent", known.Name}).File)
		}
		return nil, nil
	}
	if table.User == "" && setup.Only != nil {
		table.User = strconv.Itoa(setup.Only.UID)
	} else if table.User == "" {
		return nil, withHint(errors.New("--agent: the policy has no such agent"),
			"define it with --user ACCOUNT --workspace DIR; those there are: %s", cmp.Or(strings.Join(slices.Sorted(maps.Keys(current.Agents)), ", "), "none"))
	}
	text, err := toml.Marshal(map[string]map[string]agentTable{"agent": {f.Agent: table}})
	return []policy.File{{Path: dropIn(setup, "agent."+f.Agent), Data: bytes.TrimPrefix(text, []byte("[agent]\n"))}}, err
}

func (f *grantFlags) fill(preset, name string, current *policy.Policy) ([]byte, error) {
	all, err := presets.All()
	if err != nil {
		return nil, err
	}
	i := slices.IndexFunc(all, func(p presets.Preset) bool { return p.Name == preset })
	if i < 0 {
		return nil, withHint(errors.New("there is no such preset"), "see '%s grant presets'", program)
	}
	values := map[string]string{}
	agent := cmp.Or(current.Agents[f.Agent], &policy.Agent{Workspace: f.agent.Workspace})
	if _, ok := all[i].Params["workspace"]; ok && agent.Workspace == "" {
		values["workspace"] = "none"
	}
	for _, pair := range f.set {
		key, value, ok := strings.Cut(pair, "=")
		if values[strings.TrimSpace(key)] = value; !ok {
			return nil, errors.New("--set: want NAME=VALUE")
		}
	}
	text, err := all[i].Fill(name, f.Subject, values)
	if err != nil {
		return nil, withHint(err, "give parameters with --set NAME=VALUE; see '%s grant presets'", program)
	}
	return text, nil
}

// createWhole makes a new file appear complete, so that a daemon never reads a
// grant without its last deny rule.
func createWhole(file policy.File) error {
	dir := filepath.Dir(file.Path)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	temp, err := os.CreateTemp(dir, ".new-")
	if err != nil {
		return err
	}
	defer os.Remove(temp.Name())
	_, err = temp.Write(file.Data)
	if err := errors.Join(err, temp.Sync(), temp.Close()); err != nil {
		return err
	}
	if err = os.Link(temp.Name(), file.Path); errors.Is(err, os.ErrExist) {
		return withHint(fmt.Errorf("%s exists", file.Path), "pick another --name")
	}
	return err
}

// warnAbout prints what policy check would say of one grant.
func (a *app) warnAbout(p *policy.Policy, name string) error {
	var r checkReport
	if a.withAdmin(func(ad *admin) error { return r.fill(examined{p, ad}) }) != nil {
		r.Warnings = p.Warnings
	}
	for _, warning := range r.Warnings {
		if warning.File == p.Place(policy.Key{"grant", name}).File {
			say("warning", warning.String())
		}
	}
	return nil
}

func (a *app) grantRemoveCommand() *cobra.Command {
	return &cobra.Command{
		Use: "rm NAME", Short: "Remove a grant's file from policy.d, which ends its runs", Args: arguments("NAME"),
		RunE: func(_ *cobra.Command, args []string) error { return a.removeGrant(args[0]) },
	}
}

// removeGrant reads the files for itself, so that a mistake elsewhere in the
// policy never stands in the way of withdrawing a grant.
func (a *app) removeGrant(name string) error {
	l, err := a.layout()
	if err != nil {
		return err
	}
	files, err := keeper.Setup(l).Files()
	if err != nil {
		return err
	}
	for i, file := range files {
		var tables map[string]map[string]any
		_ = toml.Unmarshal(bytes.TrimPrefix(file.Data, []byte("\ufeff")), &tables)
		if tables["grant"][name] == nil {
			continue
		}
		if i == 0 || len(tables) > 1 || len(tables["grant"]) > 1 {
			return withHint(fmt.Errorf("the grant has no file of its own in %s", policyfs.DropIns), "remove its table from %s", file.Path)
		}
		if err := os.Remove(file.Path); err != nil {
			return err
		}
		fmt.Printf("Removed %s.\n", file.Path)
		// As when a plugin runs under it.
		if _, err := a.loadPolicy(); err != nil {
			say("warning", "the policy is now invalid, and every call is refused until you mend it: "+strings.SplitN(err.Error(), "\n", 2)[0])
		}
		return nil
	}
	return withHint(errors.New("there is no such grant"), "'%s policy check' lists the grants, and any file that cannot be read", program)
}
