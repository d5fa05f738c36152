package config

import (
	"cmp"
	"path/filepath"
)

// NomadAPI says how the agent reaches Nomad.
type NomadAPI struct {
	Address, TokenFile, Namespace         string
	CAFile, CertFile, KeyFile, ServerName string
}

// ReadNomadAPI reads the key "nomad" of an extension's object, and fills in the defaults.
func ReadNomadAPI(parent Reader) NomadAPI {
	r := parent.StrictChild("nomad", "address", "tokenFile", "namespace", "tls")
	tls := r.StrictChild("tls", "caFile", "certFile", "keyFile", "serverName")
	api := NomadAPI{
		CAFile:     readPath(tls, "caFile"),
		CertFile:   readPath(tls, "certFile"),
		KeyFile:    readPath(tls, "keyFile"),
		ServerName: Read(tls, "serverName", ""),
	}
	local := "https://127.0.0.1:4646"
	if api == (NomadAPI{}) {
		local = "http://127.0.0.1:4646"
	}
	api.Address = cmp.Or(Read(r, "address", ""), local)
	api.Namespace = cmp.Or(Read(r, "namespace", ""), "default")
	api.TokenFile = readPath(r, "tokenFile")
	return api
}

func readPath(r Reader, key string) string {
	path := Read(r, key, "")
	if path != "" && !filepath.IsAbs(path) {
		r.Failf(key, "%.60q is relative", path).Fixf("give an absolute path")
	}
	return path
}
