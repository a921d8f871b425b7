package keeper

import (
	"cmp"
	"errors"
	"os"
	"slices"

	"abadge-sandbox/internal/item"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/secret"
	"abadge-sandbox/internal/store"
	"abadge-sandbox/internal/wire"
)

// found is an item as an agent may know it.
type found struct {
	item.Info
	// exists is false also for an item that is not granted. Info then has only
	// what the caller wrote, so nothing downstream can tell the two apart.
	exists     bool
	definition *policy.Item // if the policy defines it
}

// find resolves what a caller wrote as an itemId.
func (k *Keeper) find(c *call, text string) (found, error) {
	ref, err := item.ParseRef(text)
	if err != nil {
		return found{}, wire.Invalid("itemId: %v", err).WithHint("use an id, a label or profile/label from list_items")
	}
	f, err := k.lookUp(c.policy, ref)
	if err == nil && len(c.agent.GrantsFor(f.Ref)) == 0 {
		f = found{Info: item.Info{Ref: ref}}
	}
	return f, err
}

func (k *Keeper) lookUp(p *policy.Policy, ref item.Ref) (found, error) {
	if it := p.Items[cmp.Or(ref.ID, item.ManagedID(ref))]; it != nil {
		return k.managed(it), nil
	}
	missing := found{Info: item.Info{Ref: ref}}
	if k.store == nil {
		return missing, nil
	}
	info, err := k.store.Find(ref)
	if !errors.Is(err, store.ErrNotFound) {
		return found{Info: info, exists: true}, err
	}
	if ref.Label == "" {
		if missing.Ref, err = k.store.Removed(ref.ID); !errors.Is(err, store.ErrNotFound) {
			return missing, err
		}
	}
	return missing, nil
}

func (k *Keeper) managed(it *policy.Item) found {
	return found{item.Info{Ref: it.Ref, Managed: true, Version: 1, Created: k.started, Updated: k.started}, true, it}
}

// covered lists the items that exist and that one of grants covers.
func (k *Keeper) covered(p *policy.Policy, grants []*policy.Grant) (items []found, err error) {
	targets, ids := map[item.Ref]bool{}, map[string]bool{}
	for _, g := range grants {
		if targets[g.Target] {
			continue
		}
		targets[g.Target] = true
		some, err := k.targeted(p, g.Target)
		if err != nil {
			return nil, err
		}
		for _, f := range some {
			if f.exists && !ids[f.ID] {
				ids[f.ID], items = true, append(items, f)
			}
		}
	}
	slices.SortFunc(items, func(a, b found) int { return cmp.Compare(a.String(), b.String()) })
	return items, nil
}

func (k *Keeper) targeted(p *policy.Policy, target item.Ref) (items []found, err error) {
	if !isProfile(target) {
		f, err := k.lookUp(p, target)
		return []found{f}, err
	}
	for _, it := range p.Items {
		if it.Profile == target.Profile {
			items = append(items, k.managed(it))
		}
	}
	if k.store == nil {
		return items, nil
	}
	stored, err := k.store.List(target.Profile)
	for _, info := range stored {
		items = append(items, found{Info: info, exists: true})
	}
	return items, err
}

func isProfile(target item.Ref) bool { return target.ID == "" && target.Label == "" }

func (k *Keeper) listItems(c *call, _ wire.None) (wire.Items, error) {
	usage := k.usage()
	live := slices.DeleteFunc(slices.Clone(c.agent.Grants), func(g *policy.Grant) bool { return g.Lapsed(usage) != nil })
	items, err := inTurn(c, c.share.listing, func() ([]found, error) { return k.covered(c.policy, live) })
	items = k.withVersions(c, items)
	slices.SortStableFunc(items, func(a, b found) int { return b.Created.Compare(a.Created) })
	result := wire.Items{Items: []wire.Item{}}
	for _, f := range items {
		result.Items = append(result.Items, wire.Item{
			ID: f.ID, Label: f.Label, StorageMode: f.StorageMode(), CryptoVersion: store.CryptoVersion, ContentVersion: f.Version,
			ProfileID: item.ProfileID(f.Profile), CreatedAt: wire.Timestamp(f.Created), UpdatedAt: wire.Timestamp(f.Updated),
		})
	}
	return result, err
}

// fetch reads an item's values as they are now. The caller wipes them.
func (k *Keeper) fetch(c *call, f found) (secret.Fields, error) {
	gone := wire.Refuse(wire.ItemNotFound, "the item %s is granted but does not exist", f.Ref).
		WithHint("see list_items, or ask the operator to add it")
	if !f.exists {
		return nil, gone
	}
	if f.definition != nil {
		return k.fetchManaged(c, f.definition)
	}
	content, err := k.store.Read(f.ID)
	if errors.Is(err, store.ErrNotFound) {
		return nil, gone
	}
	return content.Fields, err
}

func (k *Keeper) fetchManaged(c *call, it *policy.Item) (secret.Fields, error) {
	if k.store != nil {
		if _, err := k.store.Find(it.Ref); err == nil {
			return nil, wire.Refuse(wire.PolicyInvalid, "both the policy and the store have an item %s", it.Ref).
				WithHint("ask the operator to remove one of them")
		}
	}
	if it.Vault != nil {
		return k.fetchVault(c, it)
	}
	value, err := secret.New([]byte(os.Getenv(it.Env))), error(nil)
	if it.File != "" {
		value, err = k.readSource(it.File)
		value = value.TrimLine()
	}
	if err == nil && len(value.Reveal()) == 0 {
		// That is how a CI service passes a secret that was never set.
		err = errors.New("it is empty or not set")
	}
	if err != nil {
		k.log.Warn("cannot read an item", "item", it.String(), "error", err)
		return nil, wire.Refuse(wire.SourceUnavailable, "the value of %s cannot be read", it.Ref).
			WithHint("ask the operator to check the variable or file that the policy names for it")
	}
	return secret.Fields{"value": value}, nil
}

// readSource reads the host file that is called name in the policy's Sources.
func (k *Keeper) readSource(name string) (secret.Value, error) {
	f, err := k.launcher.Open(name)
	if err != nil {
		return secret.Value{}, err
	}
	defer f.Close()
	return secret.Read(f)
}

// pickField names the field that use means.
func pickField(use policy.Use, g *policy.Grant, fields secret.Fields) (string, error) {
	names := fields.Names()
	var refusal *wire.Error
	switch {
	case g.WholeItem:
		return "", nil
	case slices.Contains(names, use.Field):
		return use.Field, nil
	case use.Field != "":
		refusal = wire.Refuse(wire.FieldNotFound, "the item %s has no such field", use.Item)
	case len(names) == 1:
		return names[0], nil
	default:
		refusal = wire.Refuse(wire.MultiFieldItem, "the item %s has several fields", use.Item)
	}
	if g.Level != policy.Open || g.Field != "" {
		return "", refusal.WithGrant(g.Name).WithHint("ask the operator to set field in the grant %q to one of the item's", g.Name)
	}
	refusal.Meta.Fields = names
	return "", refusal.WithGrant(g.Name).WithHint("set field to one of %q", names)
}
