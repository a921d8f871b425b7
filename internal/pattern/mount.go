package pattern

import "strings"

// No parameter matches a reference to a secret file, so only the pattern says
// where such a path goes.
const mountPrefix, mountSuffix = "{{mount:", "}}"

// Mount writes the reference to the secret file called name.
func Mount(name string) string { return mountPrefix + name + mountSuffix }

// ReplaceMounts replaces each reference in arg by what replace makes of its name.
func ReplaceMounts(arg string, replace func(name string) string) string {
	var out strings.Builder
	for {
		before, rest, _ := strings.Cut(arg, mountPrefix)
		name, after, closed := strings.Cut(rest, mountSuffix)
		if !closed {
			return out.String() + arg
		}
		out.WriteString(before + replace(name))
		arg = after
	}
}
