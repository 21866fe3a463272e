//! The `write` interface of uverbs: its framing, and the commands that are too small for a file of their own.

use std::os::fd::OwnedFd;

use rustix::io::Errno;

use super::device::{Address, PORT};
use super::rules::{Refusal, Rule, breach, require};
use super::{Card, ContextId, Handle, events};
use crate::abi::*;

/// A command's bytes after its headers: the core struct, and then the driver's.
pub struct Command<'a> {
    pub context: ContextId,
    pub extended: bool,
    body: &'a [u8],
    /// Known only for an extended command. Otherwise the struct's size tells.
    core_len: Option<usize>,
}

impl Command<'_> {
    pub fn core<T: Plain>(&self) -> T {
        T::from_prefix(&self.body[..self.core_len.unwrap_or(self.body.len())])
    }

    /// The driver's struct, which follows a `Core`.
    pub fn driver<Core, T: Plain>(&self) -> T {
        T::from_prefix(self.body.get(self.core_len.unwrap_or(size_of::<Core>())..).unwrap_or_default())
    }

    /// For a command whose old form is a response address, and then the start of its extended form.
    pub fn either_form<Old, T: Plain>(&self) -> T {
        if self.extended {
            return self.core();
        }
        T::from_prefix(self.body.get(size_of::<u64>()..size_of::<Old>()).unwrap_or_default())
    }
}

#[derive(Default)]
pub struct Response {
    core: Vec<u8>,
    driver: Vec<u8>,
    /// Its number belongs in the first field.
    file: Option<OwnedFd>,
}

impl Response {
    pub fn new(core: &impl Plain) -> Self {
        Self { core: core.bytes().to_vec(), ..Self::default() }
    }

    pub fn cut(mut self, len: usize) -> Self {
        self.core.truncate(len);
        self
    }

    pub fn and(self, driver: &impl Plain) -> Self {
        Self { driver: driver.bytes().to_vec(), ..self }
    }

    pub fn with_file(self, file: OwnedFd) -> Self {
        Self { file: Some(file), ..self }
    }
}

pub type Reply = Result<Response, Refusal>;
type Handler = fn(&mut Card, &Command) -> Reply;

fn handler(number: u32) -> Option<(&'static str, Handler)> {
    Some(match number {
        IB_USER_VERBS_CMD_GET_CONTEXT => ("ibv_open_device", Card::get_context),
        IB_USER_VERBS_CMD_QUERY_DEVICE => ("ibv_query_device", Card::query_device),
        IB_USER_VERBS_CMD_QUERY_PORT => ("ibv_query_port", Card::query_port),
        IB_USER_VERBS_CMD_ALLOC_PD => ("ibv_alloc_pd", Card::alloc_pd),
        IB_USER_VERBS_CMD_DEALLOC_PD => ("ibv_dealloc_pd", Card::dealloc_pd),
        IB_USER_VERBS_CMD_CREATE_AH => ("ibv_create_ah", Card::create_ah),
        IB_USER_VERBS_CMD_DESTROY_AH => ("ibv_destroy_ah", Card::destroy_ah),
        IB_USER_VERBS_CMD_REG_MR => ("ibv_reg_mr", Card::reg_mr),
        IB_USER_VERBS_CMD_DEREG_MR => ("ibv_dereg_mr", Card::dereg_mr),
        IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL => ("ibv_create_comp_channel", Card::create_channel),
        IB_USER_VERBS_CMD_CREATE_CQ => ("ibv_create_cq", Card::create_cq),
        IB_USER_VERBS_CMD_DESTROY_CQ => ("ibv_destroy_cq", Card::destroy_cq),
        IB_USER_VERBS_CMD_CREATE_SRQ => ("ibv_create_srq", Card::create_srq),
        IB_USER_VERBS_CMD_CREATE_XSRQ => ("ibv_create_srq_ex", Card::create_tag_srq),
        IB_USER_VERBS_CMD_MODIFY_SRQ => ("ibv_modify_srq", Card::modify_srq),
        IB_USER_VERBS_CMD_QUERY_SRQ => ("ibv_query_srq", Card::query_srq),
        IB_USER_VERBS_CMD_DESTROY_SRQ => ("ibv_destroy_srq", Card::destroy_srq),
        IB_USER_VERBS_CMD_CREATE_QP => ("ibv_create_qp", Card::create_qp),
        IB_USER_VERBS_CMD_MODIFY_QP => ("ibv_modify_qp", Card::modify_qp),
        IB_USER_VERBS_CMD_QUERY_QP => ("ibv_query_qp", Card::query_qp),
        IB_USER_VERBS_CMD_DESTROY_QP => ("ibv_destroy_qp", Card::destroy_qp),
        _ => return None,
    })
}

impl Card {
    /// Returns the response's address, and any descriptor whose number goes there.
    pub fn command(&mut self, context: ContextId, bytes: &[u8]) -> Result<(i64, Option<OwnedFd>), Errno> {
        let (header, mut body) = bytes.split_at_checked(size_of::<ib_uverbs_cmd_hdr>()).ok_or(Errno::INVAL)?;
        let header = ib_uverbs_cmd_hdr::from_prefix(header);
        let extended = header.command & IB_USER_VERBS_CMD_FLAG_EXTENDED != 0;
        // Both forms begin with the response's address, if there is a response.
        let more = ib_uverbs_ex_cmd_hdr::from_prefix(body);
        let mut core_len = None;
        if extended {
            body = body.get(size_of_val(&more)..).ok_or(Errno::INVAL)?;
            core_len = Some(body.len().min(8 * usize::from(header.in_words)));
        }
        let (name, handler) = handler(header.command & IB_USER_VERBS_CMD_COMMAND_MASK).ok_or(Errno::OPNOTSUPP)?;

        // A doorbell that was rung before the command reaches the card before it.
        self.read_clock();
        self.hear_context(context);
        let response = handler(self, &Command { context, extended, body, core_len });
        let Response { core: mut bytes, driver, file } =
            response.map_err(|why| self.refuse_command(context, name, why))?;

        let mut room = 4 * usize::from(header.out_words);
        if extended {
            bytes.resize(8 * usize::from(header.out_words), 0);
            room = bytes.len() + 8 * usize::from(more.provider_out_words);
        }
        bytes.extend(driver);
        bytes.resize(room, 0);
        self.contexts[&context].memory.write(more.response, &bytes).map_err(|_| Errno::FAULT)?;
        Ok((if file.is_some() { more.response as i64 } else { 0 }, file))
    }

    pub(super) fn refuse_command(&mut self, context: ContextId, name: &str, refusal: Refusal) -> Errno {
        match refusal {
            Refusal::Plain(error) => error,
            Refusal::Broke(breach) => {
                let error = if breach.rule == Rule::Teardown { Errno::BUSY } else { Errno::INVAL };
                self.report(context, name, breach);
                error
            }
        }
    }

    pub(super) fn own_domain(&self, context: ContextId, handle: Handle) -> Result<Handle, Refusal> {
        let owned = self.domains.get(&handle) == Some(&context);
        require!(owned, ProtectionDomain, "protection domain {handle} is not open on this context");
        Ok(handle)
    }

    fn alloc_pd(&mut self, command: &Command) -> Reply {
        let handle = self.new_handle();
        self.domains.insert(handle, command.context);
        let core = ib_uverbs_alloc_pd_resp { pd_handle: handle, ..Default::default() };
        Ok(Response::new(&core).and(&mlx5_ib_alloc_pd_resp { pdn: handle }))
    }

    fn dealloc_pd(&mut self, command: &Command) -> Reply {
        let domain = self.own_domain(command.context, command.core::<ib_uverbs_dealloc_pd>().pd_handle)?;
        let qp = self.qps.values().find(|qp| qp.domain == domain).map(ToString::to_string);
        let user = qp
            .or(self.srqs.values().any(|srq| srq.domain == domain).then(|| "an SRQ".into()))
            .or(self.regions.values().any(|region| region.domain == domain).then(|| "a memory region".into()))
            .or(self.address_handles.values().any(|other| *other == domain).then(|| "an address handle".into()));
        if let Some(user) = user {
            return Err(breach!(Teardown, "{user} still uses the protection domain").into());
        }
        self.domains.remove(&domain);
        Ok(Response::default())
    }

    fn create_ah(&mut self, command: &Command) -> Reply {
        let ib_uverbs_create_ah { pd_handle, attr, .. } = command.core();
        let domain = self.own_domain(command.context, pd_handle)?;
        require!(attr.port_num == PORT, AttributeValue, "there is no port {}", attr.port_num);
        let global = (attr.is_global != 0).then_some((attr.grh.sgid_index, attr.grh.dgid));
        let address = Address {
            lid: attr.dlid,
            service_level: attr.sl,
            traffic_class: attr.grh.traffic_class,
            global,
            mac: None,
        };
        let route = self.resolve(self.contexts[&command.context].device, &address)?;
        let handle = self.new_handle();
        self.address_handles.insert(handle, domain);
        let response_length = size_of::<mlx5_ib_create_ah_resp>() as u32;
        let driver = mlx5_ib_create_ah_resp { response_length, dmac: self.devices[route.to].mac(), reserved: [0; 6] };
        Ok(Response::new(&ib_uverbs_create_ah_resp { ah_handle: handle, ..Default::default() }).and(&driver))
    }

    /// Routes as the kernel does, which on RoCE must find the neighbour's MAC.
    pub(super) fn resolve(&self, from: usize, address: &Address) -> Result<super::device::Route, Refusal> {
        let route = self.route(from, address)?;
        if self.has_next_hop(&route) { Ok(route) } else { Err(Errno::TIMEDOUT.into()) }
    }

    fn destroy_ah(&mut self, command: &Command) -> Reply {
        self.address_handles.remove(&command.core::<ib_uverbs_destroy_ah>().ah_handle).ok_or(Errno::INVAL)?;
        Ok(Response::default())
    }

    fn create_channel(&mut self, command: &Command) -> Reply {
        let (queue, file) = events::Queue::new()?;
        let handle = self.new_handle();
        self.channels.insert(handle, (command.context, queue));
        Ok(Response::default().with_file(file))
    }
}
