package policy

import (
	"slices"
	"strings"
)

// DefaultEnv carries a value when nothing names another variable.
const DefaultEnv = "ABADGE_SECRET"

const identifierChars = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_"

func isIdentifier(s string) bool {
	return s != "" && len(s) <= 256 && s[0] > '9' && strings.Trim(s, identifierChars) == ""
}

func isEnvName(s string) bool { return isIdentifier(s) && s == strings.ToUpper(s) }

// A program would load, run, print or dial a value that came in one of these.
var (
	steeringNames = []string{
		"PATH", "HOME", "USER", "LOGNAME", "SHELL", "PWD", "OLDPWD", "TMPDIR", "TMP", "TEMP", "TZ", "TZDIR", "TERM", "TERMINFO",
		"LANG", "LANGUAGE", "LOCPATH", "NLSPATH", "GCONV_PATH", "HOSTALIASES", "LOCALDOMAIN", "RES_OPTIONS", "RESOLV_HOST_CONF",
		"ENV", "IFS", "CDPATH", "GLOBIGNORE", "SHELLOPTS", "BASHOPTS", "PROMPT_COMMAND", "PS0", "PS1", "PS2", "PS4", "ZDOTDIR",
		"EDITOR", "VISUAL", "PAGER", "BROWSER", "LESSOPEN", "LESSCLOSE", "MAKEFLAGS", "MAKEFILES", "TAR_OPTIONS", "CC", "CXX",
		"NODE_OPTIONS", "NODE_PATH", "NODE_EXTRA_CA_CERTS", "NODE_TLS_REJECT_UNAUTHORIZED", "NODE_DEBUG", "BUN_OPTIONS",
		"CLASSPATH", "JAVA_HOME", "JAVA_OPTS", "JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS",
		"RUBYOPT", "RUBYLIB", "GEM_HOME", "GEM_PATH", "PHPRC", "PHP_INI_SCAN_DIR", "TCLLIBPATH", "DOTNET_STARTUP_HOOKS",
		"GOFLAGS", "GODEBUG", "GOPROXY", "GOROOT", "GOTOOLCHAIN", "RUSTC_WRAPPER", "RUSTFLAGS",
		"GIT_SSH", "GIT_SSH_COMMAND", "GIT_EXEC_PATH", "GIT_EXTERNAL_DIFF", "GIT_PROXY_COMMAND", "GIT_DIR", "GIT_TEMPLATE_DIR",
		"GIT_PAGER", "GIT_EDITOR", "CURL_HOME", "WGETRC", "SSLKEYLOGFILE", "SSH_AUTH_SOCK", "PGSSLROOTCERT",
	}
	steeringPrefixes = []string{
		"LD_", "DYLD_", "GLIBC_", "MALLOC_", "LC_", "XDG_", "BASH_", "PYTHON", "PERL", "LUA_",
		"NPM_CONFIG_", "PIP_", "GIT_CONFIG", "GIT_SSL_", "SSL_CERT_", "OPENSSL_",
	}
	steeringSuffixes = []string{"_PROXY", "_CA_BUNDLE", "_ASKPASS"}
)

// steers reports whether the variable name controls a loader, shell,
// interpreter, proxy or trust store.
func steers(name string) bool {
	return slices.Contains(steeringNames, name) ||
		slices.ContainsFunc(steeringPrefixes, func(p string) bool { return strings.HasPrefix(name, p) }) ||
		slices.ContainsFunc(steeringSuffixes, func(s string) bool { return strings.HasSuffix(name, s) })
}
