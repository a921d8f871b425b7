package cli

import (
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"abadge-sandbox/internal/dotenv"
	"abadge-sandbox/internal/item"
	"abadge-sandbox/internal/secret"
	"abadge-sandbox/internal/store"
)

var errDryRun = errors.New("dry run")

func (a *app) importCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "import FILE", Short: "Store every entry of a .env file, or none", Args: arguments("FILE"),
		Long: "Store every entry of a .env file as an item labelled with its name, or none if one\n" +
			"is wrong. No $ is expanded. FILE may be - for standard input.",
	}
	profile := cmd.Flags().String("profile", item.DefaultProfile, "put the items in this `PROFILE`")
	dryRun := cmd.Flags().Bool("dry-run", false, "say what would be stored, and store nothing")
	overwrite := cmd.Flags().Bool("overwrite", false, "replace items that exist")
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		if err := item.CheckName(*profile); err != nil {
			return fmt.Errorf("the profile %w", err)
		}
		entries, err := readDotenv(args[0])
		if err != nil {
			return err
		}
		defined := a.definedItems()
		var stored []item.Info
		put := func(tx store.Tx, e dotenv.Entry) error {
			defer e.Value.Wipe()
			ref := item.Ref{Profile: *profile, Label: e.Name}
			if err := item.CheckName(e.Name); err != nil {
				return fmt.Errorf("the name %w", err)
			} else if defined[item.ManagedID(ref)] != nil {
				return fmt.Errorf("the policy defines an item %s", ref)
			} else if _, err := tx.Find(ref); err == nil && !*overwrite {
				return withHint(fmt.Errorf("the item %s already exists", ref), "nothing was stored; --overwrite replaces items")
			}
			info, err := tx.Put(ref, store.Content{Kind: "opaque", Fields: secret.Fields{"value": e.Value}})
			stored = append(stored, info)
			return err
		}
		err = a.withAdmin(func(ad *admin) error {
			return ad.store.Change(func(tx store.Tx) error {
				for _, e := range entries {
					if err := put(tx, e); err != nil {
						return fmt.Errorf("%s:%d: %w", args[0], e.Line, err)
					}
				}
				if *dryRun {
					return errDryRun
				}
				return ad.record("item.import", stored...)
			})
		})
		if err != nil && !errors.Is(err, errDryRun) {
			return err
		}
		for _, info := range stored {
			fmt.Println(importVerb(*dryRun, info.Version > 1), info.Ref)
		}
		return nil
	}
	return cmd
}

func importVerb(dryRun, exists bool) string {
	switch {
	case dryRun && exists:
		return "Would replace"
	case dryRun:
		return "Would add"
	case exists:
		return "Replaced"
	}
	return "Added"
}

func readDotenv(path string) ([]dotenv.Entry, error) {
	f, err := openInput(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, dotenv.MaxSize+1))
	if err != nil {
		return nil, err
	}
	defer clear(data)
	entries, err := dotenv.Parse(path, data)
	if err == nil && len(entries) == 0 {
		err = fmt.Errorf("%s: has no NAME=value", path)
	}
	return entries, err
}
