package pattern

import (
	"path"
	"strings"
)

// Glob reports whether the relative path name fits glob. Each segment is as for
// path.Match, except that "**" stands for any number of segments.
func Glob(glob, name string) bool {
	return globSegments(strings.Split(glob, "/"), strings.Split(name, "/"))
}

func globSegments(glob, name []string) bool {
	if len(glob) == 0 || len(name) == 0 {
		return len(glob) == len(name)
	}
	if glob[0] == "**" {
		return globSegments(glob[1:], name) || globSegments(glob[1:], name[1:]) || globSegments(glob, name[1:])
	}
	ok, _ := path.Match(glob[0], name[0])
	return ok && globSegments(glob[1:], name[1:])
}
