package cli

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"abadge-sandbox/internal/item"
	"abadge-sandbox/internal/secret"
	"abadge-sandbox/internal/store"
)

func (a *app) itemCommand() *cobra.Command {
	return group("item", "Add, update, list and remove secrets",
		a.itemAddCommand(), a.itemUpdateCommand(), a.itemListCommand(), a.itemRemoveCommand())
}

// itemInput is the flags that say what an item holds.
type itemInput struct {
	kind   string
	fields []string
	tags   []string
}

const itemInputHelp = `

REF is an id, a label in the profile "default", or profile/label.

The value comes from a hidden prompt or standard input, never from an argument.
One line of text loses its line end; anything else is kept whole. With
--kind json, the members of a JSON object become the fields.`

func (in *itemInput) flags(cmd *cobra.Command) {
	cmd.Flags().StringVar(&in.kind, "kind", "", "one of "+strings.Join(item.Kinds, ", ")+" (default opaque)")
	cmd.Flags().StringArrayVar(&in.fields, "field", nil, "a field from a file, byte for byte, as `NAME=@FILE`; NAME alone takes the prompt or standard input (repeats)")
	cmd.Flags().StringArrayVar(&in.tags, "tag", nil, "a `TAG` to store with it (repeats)")
}

// read returns the fields that flags name or, with no such flag, one value whose
// field depends on the item.
func (in *itemInput) read() (named secret.Fields, value secret.Value, err error) {
	if in.kind != "" && !slices.Contains(item.Kinds, in.kind) {
		return nil, value, fmt.Errorf("--kind: want one of %s", strings.Join(item.Kinds, ", "))
	}
	if len(in.fields) == 0 {
		value, err = readItemValue("Value")
		return nil, value, err
	}
	named = secret.Fields{}
	for i, flag := range in.fields {
		name, source, hasSource := strings.Cut(flag, "=")
		path, isFile := strings.CutPrefix(source, "@")
		_, repeated := named[name]
		switch err = item.CheckName(name); {
		case err != nil:
			err = fmt.Errorf("the name %w", err)
		case repeated:
			err = errors.New("repeats a name")
		case !hasSource:
			named[name], err = readItemValue(name)
		case !isFile:
			err = withHint(errors.New("want NAME=@FILE"), "other accounts can see arguments, so a value is never one")
		default:
			named[name], err = readFileValue(path)
		}
		if err != nil {
			return nil, value, fmt.Errorf("--field number %d: %w", i+1, err)
		}
	}
	return named, value, nil
}

func readItemValue(what string) (secret.Value, error) {
	value, err := readValue(what)
	if err != nil {
		return value, err
	}
	text := value.Reveal()
	if len(text) == 0 {
		return value, withHint(errors.New("the value is empty"), "pipe it in, or type it at the prompt")
	}
	if trimmed := bytes.TrimSpace(text); len(trimmed) < len(text) && !bytes.Contains(trimmed, []byte("\n")) {
		say("warning", "the value has spaces or blank lines around it, which are stored with it")
	} else if bytes.HasPrefix(text, []byte{0xff, 0xfe}) || bytes.HasPrefix(text, []byte{0xfe, 0xff}) {
		say("warning", "the value looks like UTF-16 text, and is stored as it is")
	}
	return value, nil
}

func readFileValue(path string) (secret.Value, error) {
	f, err := openInput(path)
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		// What follows the @ may be a value that was meant literally.
		return secret.Value{}, fmt.Errorf("cannot open the file: %w", failure.Err)
	}
	defer f.Close()
	return secret.Read(f)
}

// fieldsOf places a value that came with no field name, among those in have.
func fieldsOf(value secret.Value, kind string, have secret.Fields) (secret.Fields, error) {
	if kind != "json" {
		name := item.MainField(kind)
		if names := have.Names(); len(names) == 1 {
			name = names[0]
		} else if len(names) > 1 && !slices.Contains(names, name) {
			return nil, withHint(errors.New("the item has several fields"), "say which with --field: %s", strings.Join(names, ", "))
		}
		return secret.Fields{name: value}, nil
	}
	var members map[string]json.RawMessage
	if json.Unmarshal(bytes.TrimPrefix(value.Reveal(), []byte("\ufeff")), &members) != nil || len(members) == 0 {
		return nil, withHint(errors.New("want a JSON object with at least one member"), "to store a document whole, leave --kind out")
	}
	fields := secret.Fields{}
	for name, raw := range members {
		if err := item.CheckName(name); err != nil {
			return nil, fmt.Errorf("the name of a member %w", err)
		}
		var text string
		if raw[0] == '"' && json.Unmarshal(raw, &text) == nil {
			raw = []byte(text)
		}
		fields[name] = secret.New(raw)
	}
	return fields, nil
}

func (a *app) itemAddCommand() *cobra.Command {
	var in itemInput
	cmd := &cobra.Command{Use: "add REF", Short: "Store a new secret", Long: "Store a new secret." + itemInputHelp, Args: arguments("REF")}
	in.flags(cmd)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		ref, err := item.ParseRef(args[0])
		if err != nil {
			return err
		} else if ref.Label == "" {
			return errors.New("the label may not look like an id")
		} else if a.definedItems()[item.ManagedID(ref)] != nil {
			return fmt.Errorf("the policy defines an item %s", ref)
		}
		fields, value, err := in.read()
		kind := cmp.Or(in.kind, "opaque")
		if err == nil && fields == nil {
			fields, err = fieldsOf(value, kind, nil)
		}
		if err != nil {
			return err
		}
		defer fields.Wipe()
		return a.withAdmin(func(ad *admin) error {
			return ad.changeItem("item.add", "Added", func(tx store.Tx) (item.Info, error) {
				if info, err := tx.Find(ref); err == nil {
					return info, withHint(fmt.Errorf("the item %s already exists", ref), "change it with '%s item update'", program)
				}
				return tx.Put(ref, store.Content{Kind: kind, Tags: in.tags, Fields: fields})
			})
		})
	}
	return cmd
}

func (a *app) itemUpdateCommand() *cobra.Command {
	var in itemInput
	var passphrase passphraseSource
	cmd := &cobra.Command{
		Use: "update REF", Short: "Give a secret a new value", Args: arguments("REF"),
		Long: "Give a secret a new value, which holds from the next call. Fields that you do not\nname stay as they are." + itemInputHelp,
	}
	in.flags(cmd)
	passphrase.flag(cmd)
	replace := cmd.Flags().Bool("replace", false, "drop all that the item holds now; this needs no passphrase")
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		ref, err := item.ParseRef(args[0])
		if err = errors.Join(err, passphrase.open()); err != nil {
			return err
		}
		fields, value, err := in.read()
		if err != nil {
			return err
		}
		return a.withAdmin(func(ad *admin) error {
			if !*replace {
				if err := ad.unlock(passphrase.ask); err != nil {
					return err
				}
			}
			return ad.changeItem("item.update", "Updated", func(tx store.Tx) (item.Info, error) {
				content := store.Content{Kind: "opaque", Fields: secret.Fields{}}
				info, err := tx.Find(ref)
				if err == nil && !*replace {
					content, err = tx.Read(info.ID)
				}
				defer content.Fields.Wipe()
				if content.Kind = cmp.Or(in.kind, content.Kind); err == nil && fields == nil {
					fields, err = fieldsOf(value, content.Kind, content.Fields)
				}
				if errors.Is(err, store.ErrIntegrity) {
					return info, withHint(err, "store it afresh with --replace")
				} else if err != nil {
					return info, err
				}
				if maps.Copy(content.Fields, fields); in.tags != nil {
					content.Tags = in.tags
				}
				return tx.Put(info.Ref, content)
			})
		})
	}
	return cmd
}

func (a *app) itemRemoveCommand() *cobra.Command {
	return &cobra.Command{
		Use: "rm REF", Short: "Remove a secret, and end the runs that use it", Args: arguments("REF"),
		RunE: func(_ *cobra.Command, args []string) error {
			ref, err := item.ParseRef(args[0])
			if err != nil {
				return err
			}
			return a.withAdmin(func(ad *admin) error {
				return ad.changeItem("item.remove", "Removed", func(tx store.Tx) (item.Info, error) {
					info, err := tx.Find(ref)
					if err != nil {
						return info, err
					}
					return info, tx.Remove(info)
				})
			})
		},
	}
}

// changeItem makes one change, audits it and says that it is done.
func (ad *admin) changeItem(event, done string, change func(store.Tx) (item.Info, error)) error {
	var info item.Info
	err := ad.store.Change(func(tx store.Tx) (err error) {
		if info, err = change(tx); err != nil {
			return err
		}
		return ad.record(event, info)
	})
	if errors.Is(err, store.ErrNotFound) {
		return withHint(err, "see '%s item list'", program)
	} else if err == nil {
		fmt.Printf("%s %s (id %s, version %d).\n", done, info.Ref, info.ID, info.Version)
	}
	return err
}
