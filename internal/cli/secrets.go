package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/wire"
)

// secretFlags collects --item and --file, each with the flags that follow it.
type secretFlags struct{ list []wire.Secret }

func (f *secretFlags) add(cmd *cobra.Command) {
	f.list = []wire.Secret{{}}
	last := func() *wire.Secret { return &f.list[len(f.list)-1] }
	item := func(delivery string) func(string) error {
		return func(ref string) error {
			if ref == "" {
				return errors.New("is empty")
			} else if last().ItemID != "" {
				f.list = append(f.list, wire.Secret{})
			}
			if last().ItemID = ref; delivery != "" {
				last().Delivery = delivery
			}
			return nil
		}
	}
	option := func(field func(*wire.Secret) *string) func(string) error {
		return func(value string) error {
			if *field(last()) != "" {
				return errors.New("is given twice for one item; put each after its --item")
			}
			*field(last()) = value
			return nil
		}
	}
	flags := cmd.Flags()
	flags.Func("item", "use the item `REF` (repeats)", item(""))
	flags.Func("file", "use the item `REF` as a file, whose path is in the variable or replaces {{mount:REF}} (repeats)", item(policy.ByFile))
	flags.Func("env", "the variable's `NAME`, for the item before it (default: the grant's, or ABADGE_SECRET)", option(func(s *wire.Secret) *string { return &s.EnvVarName }))
	flags.Func("field", "the field's `NAME`, for the item before it", option(func(s *wire.Secret) *string { return &s.Field }))
	flags.Func("grant", "the grant's `NAME`, for the item before it", option(func(s *wire.Secret) *string { return &s.Grant }))
	flags.Func("delivery", "`env` or file, for the item before it", option(func(s *wire.Secret) *string { return &s.Delivery }))
	// What follows the command's name is the command's.
	flags.SetInterspersed(false)
}

func wantCommand(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		return withHint(errors.New("want a command after --"), "see '%s --help'", cmd.CommandPath())
	}
	return nil
}
