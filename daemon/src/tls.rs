//! Certificates for gRPC over TCP. Both ends must show one that the site's authority has signed.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Error, Result, anyhow};
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::settings;

/// The port that clients try unless they are told another.
pub const USUAL_PORT: u16 = 9410;
const HTTP2: &[u8] = b"h2";

/// The daemon's TLS configuration, and the certificates of the clients that are operators.
pub(crate) struct Credentials {
    pub config: Arc<ServerConfig>,
    pub operators: Vec<CertificateDer<'static>>,
}

impl Credentials {
    pub fn read(settings: &settings::Tcp) -> Result<Self> {
        let certificate = settings
            .certificate
            .as_ref()
            .context("TCP needs mutual TLS, so tcp.certificate must be set too")?;
        let authority =
            settings.authority.as_ref().context("TCP needs mutual TLS, so tcp.authority must be set too")?;
        let key = settings.key.as_ref().unwrap_or(certificate);
        let revoked = settings.revoked.as_deref().map(|path| all(path, "revocation lists"));
        let verifier = WebPkiClientVerifier::builder_with_provider(roots(authority)?.into(), provider())
            .with_crls(revoked.transpose()?.unwrap_or_default())
            .only_check_end_entity_revocation()
            .build()
            .map_err(unusable(settings.revoked.as_ref().unwrap_or(authority), "revocation lists"))?;
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(all(certificate, "a certificate")?, private_key(key)?)
            .map_err(unusable(key, "the certificate's key"))?;
        config.alpn_protocols = vec![HTTP2.into()];
        let operators = settings.operators.as_deref().map(|path| all(path, "operators' certificates"));
        Ok(Self { config: Arc::new(config), operators: operators.transpose()?.unwrap_or_default() })
    }
}

/// A client's side, from three PEM files.
pub fn client(certificate: &Path, key: &Path, authority: &Path) -> Result<Arc<ClientConfig>> {
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots(authority)?)
        .with_client_auth_cert(all(certificate, "a certificate")?, private_key(key)?)
        .map_err(unusable(key, "the certificate's key"))?;
    config.alpn_protocols = vec![HTTP2.into()];
    Ok(Arc::new(config))
}

#[allow(deprecated, reason = "it lacks post-quantum key exchange, which would take a large C library")]
pub(crate) fn provider() -> Arc<tokio_rustls::rustls::crypto::CryptoProvider> {
    ring::default_provider().into()
}

fn roots(path: &Path) -> Result<RootCertStore> {
    const WHAT: &str = "an authority's certificate";
    let mut roots = RootCertStore::empty();
    all(path, WHAT)?.into_iter().try_for_each(|root| roots.add(root)).map_err(unusable(path, WHAT))?;
    Ok(roots)
}

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    Ok(all(path, "a private key without a passphrase")?.swap_remove(0))
}

/// Every item of one kind in a PEM file. Fails if there is none.
fn all<T: PemObject>(path: &Path, what: &'static str) -> Result<Vec<T>> {
    let text = std::fs::read(path).map_err(unusable(path, what))?;
    let found = T::pem_slice_iter(&text).collect::<Result<Vec<_>, _>>().map_err(unusable(path, what))?;
    if found.is_empty() { Err(unusable(path, what)("it holds none in PEM form")) } else { Ok(found) }
}

fn unusable<E: std::fmt::Display>(path: &Path, what: &'static str) -> impl FnOnce(E) -> Error {
    move |cause| anyhow!("cannot use {} as {what}: {cause}", path.display())
}
