package keeper

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/wire"
)

// The kernel's limit on one argument or variable is 128 KiB.
const (
	maxArgument = 128<<10 - 1
	maxEnvValue = 120 << 10
	maxCallID   = 128
)

// checkArguments refuses what is wrong with a call whatever the policy says.
func checkArguments(args wire.UseSecret) error {
	words := append([]string{args.Command, args.Cwd}, args.Args...)
	switch {
	case args.Command == "":
		return wire.Invalid("command is required")
	case slices.ContainsFunc(words, func(w string) bool { return strings.Contains(w, "\x00") }):
		return wire.Invalid("command, args and cwd cannot hold NUL")
	case slices.ContainsFunc(words, func(w string) bool { return len(w) > maxArgument }):
		return wire.Invalid("an argument is past the limit of 128 KiB").WithHint("pass long text as stdin, or as a file in the workspace")
	case args.ItemID != "" && args.ProfileID != "":
		return wire.Invalid("want itemId or profileId, not both")
	case args.ItemID == "" && args.ProfileID == "" && len(args.MountIDs) == 0:
		return wire.Invalid("want one of itemId, profileId and mountIds").WithHint("list_items shows the items that you may use")
	case args.ItemID == "" && (args.Field != "" || args.EnvVarName != ""):
		return wire.Invalid("field and envVarName go with itemId")
	case args.ItemID == "" && args.ProfileID == "" && (args.Grant != "" || args.Delivery == policy.ByEnv):
		return wire.Invalid("a mount is a file, under the grant that it was made with")
	case len(args.Also)+len(args.MountIDs) > maxSecrets:
		return tooManySecrets()
	case args.TimeoutSeconds != nil && *args.TimeoutSeconds <= 0:
		return wire.Invalid("timeoutSeconds: want more than 0")
	case len(args.CallID) > maxCallID:
		return wire.Invalid("callId is past the limit of %d bytes", maxCallID)
	}
	for i, s := range append([]wire.Secret{args.Secret}, args.Also...) {
		if i > 0 && s.ItemID == "" {
			return wire.Invalid("each entry of also needs an itemId")
		}
		if s.Delivery != "" && s.Delivery != policy.ByEnv && s.Delivery != policy.ByFile {
			return wire.Invalid(`delivery: want "env" or "file"`)
		}
	}
	return nil
}

func tooManySecrets() error {
	return wire.Invalid("past the limit of %d secrets in one run", maxSecrets).WithHint("name only the items that you need")
}

// digest identifies a call's arguments, so that a callId cannot be reused for
// others. An argument that is left out adds nothing, so the digests in the
// journal stay good when a release adds one.
func digest(args wire.UseSecret, stdin []byte) string {
	args.Stdin = ""
	h := sha256.New()
	// Strings, finite numbers and lists of them always encode.
	_ = json.NewEncoder(h).Encode(args)
	h.Write(stdin)
	return fmt.Sprintf("%x", h.Sum(nil))
}
