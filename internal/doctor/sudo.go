package doctor

import (
	"context"
	"errors"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// checkSudo checks that a's sudo rights are a list of exact, harmless commands.
// It asks sudo, which knows about aliases, includes, groups and LDAP.
func checkSudo(ctx context.Context, a Account) []Finding {
	c := check{name: "sudo", subject: a.Name}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, "sudo", "-n", "-ll", "-U", a.Name)
	cmd.Env = []string{"LC_ALL=C"}
	if errors.Is(cmd.Err, exec.ErrNotFound) {
		return c.orOK("sudo is not installed")
	}
	if a.Bare {
		return c.orOK("no rights: sudo serves no uid that lacks an account")
	}
	// The exit status for a user with no rights differs among versions.
	listing, _ := cmd.Output()
	return judgeSudo(a, string(listing))
}

// sudoRights is the part of the output of "sudo -ll" that matters here.
type sudoRights struct {
	settings []string // the defaults, and the options of every entry
	commands []string
}

func parseSudo(listing string) sudoRights {
	var r sudoRights
	inEntries := false
	for line := range strings.Lines(listing) {
		text := strings.TrimSpace(line)
		options, isOptions := strings.CutPrefix(text, "Options: ")
		switch {
		case strings.Contains(line, " may run the following commands on "):
			inEntries = true
		case inEntries && strings.HasPrefix(line, "\t"):
			// A negated command takes a right away, so it is never the danger.
			if !strings.HasPrefix(text, "!") {
				r.commands = append(r.commands, text)
			}
		case isOptions, !inEntries && strings.HasPrefix(line, " "):
			// Defaults of different scopes share a line, four spaces apart.
			r.settings = append(r.settings, strings.Split(strings.ReplaceAll(options, "    ", ", "), ", ")...)
		}
	}
	return r
}

func judgeSudo(a Account, listing string) []Finding {
	c := check{name: "sudo", subject: a.Name}
	rights := parseSudo(listing)
	if len(rights.commands) == 0 {
		if !strings.Contains(listing, " is not allowed to run sudo") {
			c.add(Fail, "read 'sudo -ll -U "+a.Name+"' and 'visudo --check'", "sudo did not list this account's rights")
		}
		return c.orOK("no rights")
	}
	for _, setting := range rights.settings {
		if steersProgram(setting) {
			c.add(Fail, "remove it with visudo", "%s lets the account choose what a listed program loads", setting)
		}
	}
	for _, command := range rights.commands {
		if status, why := judgeCommand(a, command); status != OK {
			c.add(status, `with visudo, list only exact commands, such as "/usr/bin/systemctl restart app.service"`,
				"%s: %s", command, why)
		}
	}
	return c.orOK("only exact commands: %s", strings.Join(rights.commands, ", "))
}

func steersProgram(setting string) bool {
	// One that is bound to a command or target follows its scope: "Defaults!/bin/x setenv".
	if strings.HasPrefix(setting, "Defaults") {
		_, setting, _ = strings.Cut(setting, " ")
	}
	if kept, ok := strings.CutPrefix(setting, "env_keep"); ok && !strings.HasPrefix(kept, "-=") {
		return slices.ContainsFunc(strings.Fields(strings.Trim(kept, `+="`)), func(name string) bool {
			return name == "*" || strings.HasPrefix(name, "LD_") ||
				slices.Contains([]string{"BASH_ENV", "ENV", "PYTHONPATH", "PERL5LIB", "PERL5OPT", "RUBYLIB", "NODE_OPTIONS"}, name)
		})
	}
	return setting == "setenv" || setting == "!env_reset"
}

func judgeCommand(a Account, command string) (Status, string) {
	words := strings.Fields(command)
	// Digests come first: "sha256:…, sha256:… /usr/bin/x".
	for len(words) > 1 && strings.HasPrefix(words[0], "sha") {
		words = words[1:]
	}
	program, args := words[0], words[1:]
	line := strings.Join(args, " ")
	isRegexp := strings.HasPrefix(line, "^") && strings.HasSuffix(line, "$")
	switch {
	case program == "ALL":
		return Fail, "allows every command"
	case program == "list":
		return OK, "" // only lets the account read others' rights
	case strings.ContainsAny(program, "*?[^") || strings.HasSuffix(program, "/"):
		return Fail, "allows more than one program"
	case escapes(program, args):
		return Fail, "is a shell or can start one"
	case pages(program, args):
		return Fail, "starts a pager, which can start a shell; add --no-pager"
	case len(args) == 0:
		return Fail, `allows any arguments; add "" to allow none`
	case !isRegexp && strings.ContainsAny(line, "*?["):
		return Fail, "a wildcard also matches further arguments"
	}
	for _, word := range words {
		if _, value, ok := strings.Cut(word, "="); ok {
			word = value
		}
		if filepath.IsAbs(word) {
			if at := a.writable(word); at != "" {
				return Fail, "the account can change " + at
			}
		}
	}
	if isRegexp {
		return Warn, "what a regular expression allows is not checked"
	}
	return OK, ""
}

// Programs that run other programs, or hand out rights, whatever their
// arguments look like. No such list is complete.
const escapePrograms = `
	sh ash bash dash zsh ksh mksh csh tcsh fish busybox toybox
	python perl ruby node nodejs deno bun php lua tclsh expect awk gawk mawk java
	sudo sudoedit su doas pkexec runuser setpriv capsh chroot nsenter unshare
	env xargs nice ionice nohup setsid timeout time stdbuf taskset flock watch script screen tmux
	systemd-run run machinectl at crontab gdb strace ltrace perf
	vi vim view nvim ex ed nano emacs less more most pager man
	make git npm npx pip gem ssh ftp sftp socat nc ncat psql mysql sqlite gnuplot
	docker podman nerdctl ctr runc lxc incus kubectl
	apt apt-get aptitude dpkg dnf yum rpm snap
	visudo passwd chpasswd usermod useradd gpasswd insmod abadge-sandbox`

// names returns what a program is called and what it links to, with no version:
// /usr/bin/editor may be "vim.basic", and python3.11 is "python".
func names(program string) []string {
	paths := []string{program}
	if target, err := filepath.EvalSymlinks(program); err == nil {
		paths = append(paths, target)
	}
	for i, path := range paths {
		name, _, _ := strings.Cut(filepath.Base(path), ".")
		paths[i] = strings.TrimRight(name, "0123456789")
	}
	return paths
}

func escapes(program string, args []string) bool {
	called := names(program)
	return overlap(called, strings.Fields(escapePrograms)...) ||
		overlap(called, "find") && overlap(args, "-exec", "-execdir", "-ok", "-okdir") ||
		overlap(called, "systemctl") && overlap(args, "edit", "link", "set-environment", "import-environment")
}

func pages(program string, args []string) bool {
	called := names(program)
	lists := slices.ContainsFunc(args, func(arg string) bool { return strings.HasPrefix(arg, "list-") })
	return !overlap(args, "--no-pager") && (overlap(called, "journalctl") ||
		overlap(called, "systemctl") && (lists || overlap(args, "status", "show", "cat", "help", `""`)))
}

func overlap(words []string, wanted ...string) bool {
	return slices.ContainsFunc(words, func(w string) bool { return slices.Contains(wanted, w) })
}
