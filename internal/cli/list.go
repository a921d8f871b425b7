package cli

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"abadge-sandbox/internal/item"
	"abadge-sandbox/internal/secret"
	"abadge-sandbox/internal/store"
	"abadge-sandbox/internal/wire"
)

type listedItem struct {
	ID             string   `json:"id"`
	Label          string   `json:"label"`
	Profile        string   `json:"profile"`
	ProfileID      string   `json:"profileId"`
	StorageMode    string   `json:"storageMode"`
	ContentVersion int      `json:"contentVersion,omitempty"`
	CreatedAt      string   `json:"createdAt,omitempty"`
	UpdatedAt      string   `json:"updatedAt,omitempty"`
	Kind           string   `json:"kind,omitempty"`
	Fields         []string `json:"fields,omitempty"`
	Tags           []string `json:"tags,omitempty"`
	Damaged        bool     `json:"damaged,omitempty"`
}

// listItems returns the stored items and those that the policy defines. With
// inside, and a key file, it also says what each stored one holds.
func (a *app) listItems(profile string, inside bool) ([]listedItem, error) {
	var infos []item.Info
	for _, it := range a.definedItems() {
		if profile == "" || it.Profile == profile {
			infos = append(infos, item.Info{Ref: it.Ref, Managed: true})
		}
	}
	items := []listedItem{}
	err := a.withAdmin(func(ad *admin) error {
		stored, err := ad.store.List(profile)
		inside = inside && ad.unlock(func() (secret.Value, error) { return secret.Value{}, store.ErrLocked }) == nil
		for _, info := range append(infos, stored...) {
			listed := listedItem{ID: info.ID, Label: info.Label, Profile: info.Profile, ProfileID: item.ProfileID(info.Profile), StorageMode: info.StorageMode()}
			if !info.Managed {
				listed.ContentVersion, listed.CreatedAt, listed.UpdatedAt = info.Version, wire.Timestamp(info.Created), wire.Timestamp(info.Updated)
			}
			if inside && !info.Managed {
				content, err := ad.store.Read(info.ID)
				listed.Kind, listed.Fields, listed.Tags, listed.Damaged = content.Kind, content.Fields.Names(), content.Tags, err != nil
				content.Fields.Wipe()
			}
			items = append(items, listed)
		}
		return err
	})
	slices.SortFunc(items, func(a, b listedItem) int {
		return cmp.Or(cmp.Compare(a.Profile, b.Profile), cmp.Compare(a.Label, b.Label))
	})
	return items, err
}

func (a *app) itemListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List secrets, without their values", Args: arguments()}
	asJSON := jsonFlag(cmd)
	profile := cmd.Flags().String("profile", "", "only the items of this `PROFILE`")
	cmd.RunE = func(*cobra.Command, []string) error {
		items, err := a.listItems(*profile, true)
		if err != nil {
			return err
		} else if *asJSON {
			return printJSON(items)
		}
		rows := [][]string{{"ITEM", "KIND", "FIELDS", "VERSION", "UPDATED", "ID"}}
		for _, it := range items {
			kind, version := cmp.Or(it.Kind, "(encrypted)"), strconv.Itoa(it.ContentVersion)
			if it.Damaged {
				kind = "(damaged)"
			} else if it.ContentVersion == 0 {
				kind, version = "(in the policy)", "-"
			}
			ref := item.Ref{Profile: it.Profile, Label: it.Label}
			rows = append(rows, []string{ref.String(), kind, cmp.Or(strings.Join(it.Fields, ","), "-"), version, cmp.Or(it.UpdatedAt, "-"), it.ID})
		}
		return printTable(rows)
	}
	return cmd
}

func (a *app) profileCommand() *cobra.Command {
	type listedProfile struct {
		ID    string `json:"id"`
		Name  string `json:"name"`
		Items int    `json:"items"`
	}
	list := &cobra.Command{Use: "list", Short: "List profiles; one exists while an item names it", Args: arguments()}
	asJSON := jsonFlag(list)
	list.RunE = func(*cobra.Command, []string) error {
		items, err := a.listItems("", false)
		if err != nil {
			return err
		}
		profiles := []listedProfile{}
		for i, it := range items {
			if i == 0 || items[i-1].Profile != it.Profile {
				profiles = append(profiles, listedProfile{ID: it.ProfileID, Name: it.Profile})
			}
			profiles[len(profiles)-1].Items++
		}
		if *asJSON {
			return printJSON(profiles)
		}
		rows := [][]string{{"PROFILE", "ITEMS", "ID"}}
		for _, p := range profiles {
			rows = append(rows, []string{p.Name, strconv.Itoa(p.Items), p.ID})
		}
		return printTable(rows)
	}
	return group("profile", "List profiles", list)
}
