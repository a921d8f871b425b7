package keeper

import (
	"bytes"
	"maps"
	"slices"
	"strings"

	"abadge-sandbox/internal/ns"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/secret"
	"abadge-sandbox/internal/wire"
)

// maxValues bounds all the values of one run together.
const maxValues = 32 << 20

// exposed returns the real values that enter a's sandbox.
func (a *admission) exposed() (values []secret.Value) {
	for _, s := range a.secrets {
		if a.Grant(s.Use).Level != policy.Brokered {
			values = append(values, s.fields[s.Field])
		}
	}
	return values
}

// command turns an admission into the message for init. This is the one place
// where a value is put into a sandbox.
func (a *admission) command(c *call) (ns.Command, error) {
	command := ns.Command{Argv: append([]string{a.Argv[0]}, a.args...), Dir: a.dir, Keep: a.Keep}
	env := map[string][]byte{}
	for name, value := range a.Env {
		env[name] = []byte(value)
	}
	if c.shell != nil {
		for _, name := range a.PassEnv {
			if value, ok := c.shell.Env[name]; ok && !bytes.Contains(value, []byte{0}) {
				env[name] = value
			}
		}
	}
	files, total := map[string]string{}, 0
	for _, s := range a.secrets {
		g := a.Grant(s.Use)
		value := []byte(s.standIn)
		if g.Level != policy.Brokered {
			value = s.fields[s.Field].Reveal()
		}
		if total += len(value); total > maxValues {
			return command, wire.Invalid("the values together are past the limit of 32 MiB").WithHint("use fewer items in one run")
		}
		if s.Delivery == policy.ByFile {
			command.Files = append(command.Files, ns.File{Path: s.path, Data: value})
			value = []byte(s.path)
		} else if len(value) > maxEnvValue || bytes.Contains(value, []byte{0}) {
			return command, wire.Invalid("%s cannot go into a variable, which has a limit of 120 KiB and no NUL", s.Item).
				WithHint(`set delivery to "file"`)
		}
		if s.Env != "" {
			env[s.Env] = value
		}
		for path, text := range g.Files {
			files[path] = addText(files[path], strings.ReplaceAll(text, policy.StandIn, s.standIn))
		}
	}
	for _, path := range slices.Sorted(maps.Keys(files)) {
		command.Files = append(command.Files, ns.File{Path: path, Data: []byte(files[path])})
	}
	for _, name := range slices.Sorted(maps.Keys(env)) {
		command.Env = append(command.Env, append([]byte(name+"="), env[name]...))
	}
	a.network.addTo(&command)
	if a.Keeps {
		for _, value := range a.exposed() {
			command.Withhold = append(command.Withhold, value.Reveal())
		}
	}
	return command, nil
}

// addText joins what several grants put into one file, as with ~/.netrc.
func addText(have, more string) string {
	if have == "" || have == more {
		return more
	}
	return strings.TrimSuffix(have, "\n") + "\n" + more
}
