// Package presets holds ready-made grants and fills them in.
//
// A preset is a file NAME.preset: a TOML head that describes it and its
// parameters, a line "---", and the keys of a grant. There <p> stands for the
// parameter p, and a line that names an empty parameter is left out. For a path,
// <p:escaped> writes / as %2f. For a URL, <p:bare> drops the scheme, <p:host>
// the path too, and <p:name> the port as well. No parameter's pattern may admit
// a quote, a backslash or a line end, so a value cannot leave its string.
package presets

import (
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
)

//go:embed *.preset
var files embed.FS

// A Preset is a grant with gaps.
type Preset struct {
	Name    string           `toml:"-"       json:"name"`
	Summary string           `toml:"summary" json:"summary"`
	Params  map[string]Param `toml:"params"  json:"params"`
	body    string
}

// A Param is one gap. It is required unless it has a default.
type Param struct {
	Help    string  `toml:"help"    json:"help"`
	Pattern string  `toml:"pattern" json:"pattern"`
	Default *string `toml:"default" json:"default,omitempty"`
}

// Subject is the part of a grant that no preset knows.
type Subject struct {
	Agent   string `toml:"agent"`
	Item    string `toml:"item"`
	Field   string `toml:"field,omitempty"`
	Expires string `toml:"expires,omitempty"`
}

// All returns the presets in order of name.
func All() ([]Preset, error) {
	names, err := fs.Glob(files, "*.preset")
	if err != nil {
		return nil, err
	}
	var all []Preset
	for _, name := range names {
		data, err := files.ReadFile(name)
		if err != nil {
			return nil, err
		}
		head, body, _ := strings.Cut(string(data), "\n---\n")
		p := Preset{Name: strings.TrimSuffix(name, ".preset"), body: body}
		if err := toml.Unmarshal([]byte(head), &p); err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		all = append(all, p)
	}
	return all, nil
}

// ParamNames returns the names of p's parameters in order.
func (p Preset) ParamNames() []string { return slices.Sorted(maps.Keys(p.Params)) }

// Fill returns a policy file that holds p as the grant called name.
func (p Preset) Fill(name string, subject Subject, values map[string]string) ([]byte, error) {
	for given := range values {
		if _, ok := p.Params[given]; !ok {
			return nil, fmt.Errorf("the parameters of %s are %s", p.Name, strings.Join(p.ParamNames(), ", "))
		}
	}
	lines := slices.Collect(strings.Lines(p.body))
	var pairs []string
	for _, key := range p.ParamNames() {
		value, given := values[key]
		value, err := p.Params[key].check(name, value, given)
		if err != nil {
			return nil, fmt.Errorf("the parameter %s %w: want %s", key, err, p.Params[key].Help)
		}
		if value == "" {
			lines = slices.DeleteFunc(lines, func(line string) bool { return strings.Contains(line, "<"+key+">") })
		}
		bare := strings.TrimPrefix(value, "https://")
		host, _, _ := strings.Cut(bare, "/")
		hostName, _, _ := strings.Cut(host, ":")
		pairs = append(pairs, "<"+key+">", value, "<"+key+":escaped>", strings.ReplaceAll(value, "/", "%2f"),
			"<"+key+":bare>", bare, "<"+key+":host>", host, "<"+key+":name>", hostName)
	}
	head, err := toml.Marshal(map[string]map[string]Subject{"grant": {name: subject}})
	if err != nil {
		return nil, err
	}
	return fmt.Appendf(nil, "# From the preset %s. Edit it freely: a saved change holds from the next call.\n%s%s",
		p.Name, strings.TrimPrefix(string(head), "[grant]\n"), strings.NewReplacer(pairs...).Replace(strings.Join(lines, ""))), nil
}

func (p Param) check(name, value string, given bool) (string, error) {
	if !given {
		if p.Default == nil {
			return "", errors.New("is missing")
		}
		return *p.Default, nil
	}
	// As people paste them from a browser or a git remote.
	if value = strings.TrimRight(strings.TrimSpace(value), "/"); name == "repo" || name == "project" {
		value = strings.TrimSuffix(value, ".git")
	}
	if ok, err := regexp.MatchString(`^(?:`+p.Pattern+`)$`, value); err != nil || !ok || strings.Contains(value+"/", "../") {
		return "", errors.New("is not valid")
	}
	return value, nil
}
