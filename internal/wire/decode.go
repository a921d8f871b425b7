package wire

import (
	"bytes"
	"encoding/json"
	"errors"
	"reflect"
	"slices"
	"strings"
)

// Decode reads a JSON object into the struct T, strictly. Empty input counts as
// an empty object. No error repeats the input.
func Decode[T any](data []byte) (T, error) {
	var v T
	if len(data) == 0 {
		return v, nil
	}
	if values(data) > maxValues {
		return v, Invalid("the request is past the limit of %d values", maxValues)
	}
	err := json.Unmarshal(data, &v)
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && mismatch.Field != "" {
		return v, Invalid("%s: want %s", strings.TrimPrefix(mismatch.Field, "Secret."), jsonKind(mismatch.Type))
	} else if err != nil {
		return v, Invalid("want one JSON object")
	}
	return v, checkKeys(data, reflect.TypeFor[T]())
}

// maxValues bounds the work of decoding, which a request's size does not: "{}," is
// three bytes, and a hundred in memory.
const maxValues = 20_000

// values counts the commas outside strings.
func values(data []byte) (commas int) {
	for i, quoted := 0, false; i < len(data); i++ {
		switch {
		case data[i] == '"':
			quoted = !quoted
		case quoted && data[i] == '\\':
			i++
		case !quoted && data[i] == ',':
			commas++
		}
	}
	return commas
}

func jsonKind(t reflect.Type) string {
	switch t.Kind() {
	case reflect.String:
		return "a string"
	case reflect.Bool:
		return "true or false"
	case reflect.Slice:
		return "an array"
	case reflect.Struct, reflect.Map:
		return "an object"
	case reflect.Float64:
		return "a number"
	}
	return "a whole number"
}

// checkKeys refuses what encoding/json lets by: keys that are unknown, in the
// wrong case or repeated. With those, a client that shows a call for approval
// could see one command while the keeper ran another. data is known to fit t.
func checkKeys(data []byte, t reflect.Type) error {
	for t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	list := t.Kind() == reflect.Slice && t.Elem().Kind() == reflect.Struct
	if !list && t.Kind() != reflect.Struct {
		return nil
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	if _, err := decoder.Token(); err != nil {
		return err
	}
	var names, seen []string
	var types []reflect.Type
	if !list {
		for _, f := range reflect.VisibleFields(t) {
			if name, _, _ := strings.Cut(f.Tag.Get("json"), ","); name != "" {
				names, types = append(names, name), append(types, f.Type)
			}
		}
	}
	for decoder.More() {
		var inner reflect.Type
		if list {
			inner = t.Elem()
		} else {
			token, err := decoder.Token()
			if err != nil {
				return err
			}
			key, _ := token.(string)
			i := slices.Index(names, key)
			if i < 0 {
				return Invalid("an argument has an unknown name").WithHint("the names are exactly: [%s]", strings.Join(names, ", "))
			} else if slices.Contains(seen, key) {
				return Invalid("%s is given twice", key)
			}
			inner, seen = types[i], append(seen, key)
		}
		var value json.RawMessage
		if err := decoder.Decode(&value); err != nil {
			return err
		}
		if err := checkKeys(value, inner); err != nil {
			return err
		}
	}
	return nil
}
