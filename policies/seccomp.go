// Package policies holds the data that is built into the binary: the seccomp
// profile and the grant presets.
package policies

import _ "embed"

// Seccomp is the system call profile, in the form that its first lines describe.
//
//go:embed seccomp.txt
var Seccomp string
